#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "core/common/descriptor.h"

namespace pgsdk {

// Owns a shared mapping of a file.
class Mapping {
 public:
  // A forked child inherits only the mappings that hold this rank's own tensors.
  enum class Use : uint8_t { kLink, kOwnTensors, kPeersRegion };

  Mapping(int fd, size_t bytes, Use use) : bytes_(bytes) {
    const auto no_fork = hold_off_fork();
    const int protection = PROT_READ | (use == Use::kPeersRegion ? 0 : PROT_WRITE);
    address_ = mmap(nullptr, bytes, protection, MAP_SHARED, fd, 0);
    checked(address_ == MAP_FAILED ? -1 : 0, "mapping shared memory");
    if (use != Use::kOwnTensors) madvise(address_, bytes_, MADV_DONTFORK);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (generation_ == fork_generation()) munmap(address_, bytes_);
  }

  // Returns false if the kernel refuses.
  bool allow_writes() const { return mprotect(address_, bytes_, PROT_READ | PROT_WRITE) == 0; }

  std::byte* data() const { return static_cast<std::byte*>(address_); }
  size_t size() const { return bytes_; }

 private:
  void* address_ = nullptr;
  size_t bytes_;
  uint32_t generation_ = fork_generation();
};

}  // namespace pgsdk
