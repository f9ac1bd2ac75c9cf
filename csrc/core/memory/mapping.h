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
  enum class Use : uint8_t { kLink, kOwnTensors, kPeersTensors };

  Mapping(int fd, size_t bytes, Use use)
      : address_(mmap(nullptr, bytes, PROT_READ | (use == Use::kPeersTensors ? 0 : PROT_WRITE),
                      MAP_SHARED, fd, 0)),
        bytes_(bytes) {
    checked(address_ == MAP_FAILED ? -1 : 0, "mapping shared memory");
    if (use != Use::kOwnTensors) madvise(address_, bytes_, MADV_DONTFORK);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (generation_ == fork_generation()) munmap(address_, bytes_);
  }

  std::byte* data() const { return static_cast<std::byte*>(address_); }
  size_t size() const { return bytes_; }

 private:
  void* address_;
  size_t bytes_;
  uint32_t generation_ = fork_generation();
};

}  // namespace pgsdk
