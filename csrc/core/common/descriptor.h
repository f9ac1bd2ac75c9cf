#pragma once

#include <poll.h>

#include <cstdint>
#include <mutex>
#include <span>

#include "core/common/clock.h"
#include "core/common/resources.h"

namespace pgsdk {

// A number that changes in a forked child, so that an object can tell that it belongs to the
// parent.
uint32_t fork_generation();

// No thread can fork while this is held. Hold it from making something that a child must not
// inherit until that has been arranged.
std::unique_lock<std::recursive_mutex> hold_off_fork();

// Owns a file descriptor. A forked child loses it at once: otherwise the child would keep a
// socket open, and hide its parent's death from the peers.
class Descriptor {
 public:
  explicit Descriptor(int fd);
  static Descriptor duplicate(int fd);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  int get() const { return fd_; }

 private:
  int fd_;
  uint32_t generation_;
};

// The eventfd does not block.
Descriptor make_eventfd();
// Waits for one of `events`, but no longer than `until`.
void sleep_on(std::span<pollfd> events, TimePoint until);

}  // namespace pgsdk
