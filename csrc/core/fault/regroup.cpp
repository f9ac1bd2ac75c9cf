#include "core/fault/regroup.h"

#include <numeric>

namespace pgsdk {
namespace {

// No frame of a collective has this kind.
constexpr uint32_t kMarker = 0;

std::vector<int> count_up(size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

void LaneDrainer::regroup(const std::vector<int>& survivors, int new_rank) {
  std::vector<Markers> kept;
  kept.reserve(survivors.size());
  for (const int rank : survivors) {
    kept.push_back({markers_[rank].owed + 1, markers_[rank].awaited + 1});
  }
  kept[new_rank] = {};
  markers_ = std::move(kept);
  clean_ = false;
}

bool LaneDrainer::drain(const Links& links) {
  bool moved = false;
  clean_ = true;
  for (size_t peer = 0; peer < links.size(); ++peer) {
    auto& [owed, awaited] = markers_[peer];
    for (; owed > 0 && links[peer]->can_send(Lane::kCollective, 0); --owed) {
      links[peer]->send(Lane::kCollective, Head{kMarker}, {});
      moved = true;
    }
    if (const auto frame = awaited > 0 ? links[peer]->peek(Lane::kCollective) : std::nullopt) {
      if (frame->head.kind == kMarker) --awaited;
      links[peer]->pop(Lane::kCollective);
      moved = true;
    }
    clean_ &= owed == 0 && awaited == 0;
  }
  return moved;
}

ExcludedPeers::ExcludedPeers(Links links, MessageQueue& messages)
    : links_(std::move(links)), messages_(links_, messages, count_up(links_.size())) {}

bool ExcludedPeers::flush() {
  messages_.flush();
  bool any_left = false;
  for (std::unique_ptr<Link>& link : links_) {
    if (!link) continue;
    link->flush();
    link->refresh();
    try {
      if (link->peek(Lane::kMessage)) link->pop(Lane::kMessage);
    } catch (const ProtocolError&) {  // NOLINT(bugprone-empty-catch): it has no say any more
    }
    if (link->ended(Lane::kMessage)) link.reset();
    any_left |= link != nullptr;
  }
  return any_left;
}

}  // namespace pgsdk
