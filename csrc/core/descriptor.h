#pragma once

#include <cstdint>

namespace pgsdk {

// Changes in a forked child, so that objects can tell that they belong to another process.
uint32_t fork_generation();

// Throws std::system_error from errno if `result` is negative.
int checked(int result, const char* what);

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

}  // namespace pgsdk
