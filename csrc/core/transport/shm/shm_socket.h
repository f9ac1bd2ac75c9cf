#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "core/common/descriptor.h"
#include "core/memory/array.h"
#include "core/memory/region.h"

namespace pgsdk {

// The Unix socket beside a shared-memory link. A byte on it wakes the peer, its end is a death, and
// it carries the files of the regions that either side lends from. Not thread-safe.
class ShmSocket {
 public:
  explicit ShmSocket(Descriptor socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  bool ended() const { return ended_; }
  void ring();
  // Takes some of what has arrived. False if there was nothing.
  bool drain();

  // Whether `borrow` has drained the socket since the last call, and so may have taken a ring.
  bool took_ring() { return std::exchange(took_ring_, false); }

  // Sees to it that the peer can map `region`. False if that cannot be done now.
  bool share(const Region& region);
  // Bytes in one of the peer's regions, or nothing if that is gone. Throws if they are out of
  // bounds.
  std::optional<Bytes> borrow(int peer, uint64_t region, uint64_t offset, uint64_t length);

 private:
  void adopt(const Descriptor& file);

  Descriptor socket_;
  bool ended_ = false;
  bool took_ring_ = false;
  std::map<uint64_t, std::weak_ptr<const Region>> shared_;
  std::map<uint64_t, std::unique_ptr<Mapping>> borrowed_;
};

}  // namespace pgsdk
