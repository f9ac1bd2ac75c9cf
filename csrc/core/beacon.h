#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>

#include "core/clock.h"
#include "core/descriptor.h"

namespace pgsdk {

// A port that a peer listens on for as long as it is in the group. A connection can break with both
// ends alive, but only the peer's own kernel refuses a new one.
class Beacon {
 public:
  // One that proves nothing.
  Beacon() = default;
  // `address` is numeric.
  Beacon(const std::string& address, int port);

  // Never blocks: the answer to a probe shows on a later call.
  bool refuses();

 private:
  sockaddr_storage address_{};
  socklen_t length_ = 0;
  std::optional<Descriptor> probe_;
  TimePoint next_probe_;
  bool refused_ = false;
};

}  // namespace pgsdk
