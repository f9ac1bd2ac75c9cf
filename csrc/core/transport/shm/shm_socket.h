#pragma once

#include <map>
#include <memory>
#include <utility>

#include "core/common/descriptor.h"
#include "core/memory/region.h"
#include "core/transport/transport.h"

namespace pgsdk {

// The Unix socket that accompanies a shared-memory segment. A byte on it wakes the peer, and its
// end tells of the peer's death. It also passes the files of the regions that either side exposes.
// Not thread-safe.
class ShmSocket final : public LocalPeer {
 public:
  explicit ShmSocket(Descriptor socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  bool ended() const { return ended_; }
  // Reads some of what has arrived. Returns false if there was nothing.
  bool drain();

  // Whether `find` has read the socket since the last call, and so may have consumed a wake-up.
  bool took_wake_up() { return std::exchange(took_wake_up_, false); }

  bool share(const Region& region) override;
  std::shared_ptr<const Mapping> find(uint64_t region) override;
  void forget(uint64_t region) override { mapped_.erase(region); }
  void wake_peer() override;

 private:
  void adopt(const Descriptor& file);

  Descriptor socket_;
  bool ended_ = false;
  bool took_wake_up_ = false;
  std::map<uint64_t, std::weak_ptr<const Region>> shared_;
  std::map<uint64_t, std::shared_ptr<const Mapping>> mapped_;
};

}  // namespace pgsdk
