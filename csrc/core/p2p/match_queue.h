#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <tuple>

namespace pgsdk {

inline constexpr int kAnyPeer = -1;

// Recvs that wait for their sends, or sends that wait for their recvs. A match never walks past the
// entries of other tags or peers. Not thread-safe.
template <typename Entry>
class MatchQueue {
 public:
  // Gives the entry's place in the order, which `erase` takes.
  int64_t push_back(int32_t tag, int peer, Entry entry) {
    const Key key{tag, peer, ++last_};
    if (spare_) {
      spare_.key() = key;
      spare_.mapped() = std::move(entry);
      entries_.insert(std::move(spare_));
    } else {
      entries_.emplace(key, std::move(entry));
    }
    return last_;
  }
  void push_front(int32_t tag, int peer, Entry entry) {
    entries_.emplace(Key{tag, peer, --first_}, std::move(entry));
  }
  bool erase(int32_t tag, int peer, int64_t position) {
    return entries_.erase({tag, peer, position}) > 0;
  }
  void clear() { entries_.clear(); }

  // Takes the oldest entry that matches. kAnyPeer, here or in an entry, matches every peer.
  std::optional<Entry> take(int32_t tag, int peer) {
    auto oldest = entries_.end();
    auto next = first_from(tag, kAnyPeer);
    while (next != entries_.end() && next->first.tag == tag) {
      const int other = next->first.peer;
      if (peer != kAnyPeer && other > peer) break;
      const bool matches = peer == kAnyPeer || other == kAnyPeer || other == peer;
      if (matches && (oldest == entries_.end() || next->first.position < oldest->first.position)) {
        oldest = next;
      }
      if (other == peer && peer != kAnyPeer) break;
      next = first_from(tag, std::max(other + 1, peer));
    }
    if (oldest == entries_.end()) return std::nullopt;
    spare_ = entries_.extract(oldest);
    return std::move(spare_.mapped());
  }

  // Calls `visit(tag, entry)`, which must not change the queue.
  template <typename Visit>
  void each(const Visit& visit) const {
    for (const auto& [key, entry] : entries_) visit(key.tag, entry);
  }

 private:
  struct Key {
    int32_t tag;
    int peer;
    int64_t position;
    auto operator<=>(const Key&) const = default;
  };

  auto first_from(int32_t tag, int peer) {
    return entries_.lower_bound({tag, peer, std::numeric_limits<int64_t>::min()});
  }

  std::map<Key, Entry> entries_;
  // The last node that was taken is used again, so that a stream of calls needs no allocation.
  typename std::map<Key, Entry>::node_type spare_;
  int64_t first_ = 0;
  int64_t last_ = 0;
};

}  // namespace pgsdk
