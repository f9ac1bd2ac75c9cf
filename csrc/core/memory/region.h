// Memory that peers on this host can map and read. It holds tensors, or stages their bytes.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/common/descriptor.h"
#include "core/memory/mapping.h"

namespace pgsdk {

// The result is never zero.
uint64_t random_id();

// The first page of a region's file.
struct RegionHeader {
  uint64_t id;
  std::atomic<bool> retired;  // Set once it holds no tensor, so that peers may unmap it.
};

class Region : public std::enable_shared_from_this<Region> {
 public:
  static constexpr size_t kHeaderBytes = 4096;

  // Staged bytes stay readable after their owner has gone, as peers may have yet to read them.
  enum class Use : uint8_t { kTensors, kOutbox, kHostSegment };

  // `bytes` includes the header. A page takes memory only once it is touched.
  Region(size_t bytes, Use use);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  uint64_t id() const { return id_; }
  int fd() const { return file_.get(); }
  std::byte* base() const { return mapping_.data(); }
  size_t bytes() const { return mapping_.size(); }
  bool inherited() const { return generation_ != fork_generation(); }

 private:
  uint64_t id_;
  Use use_;
  Descriptor file_;
  Mapping mapping_;
  uint32_t generation_ = fork_generation();
};

}  // namespace pgsdk
