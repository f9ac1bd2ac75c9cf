// What a backend written in C++ implements. It needs neither torch nor Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace pgsdk::plugin {

// Goes up with any change to these headers. pgsdk refuses a backend that was built with another.
inline constexpr int kAbiVersion = 1;
inline constexpr const char* kCapsuleName = "pgsdk.backend/1";

enum class Op : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kBand, kBor, kBxor };

// Contiguous host memory that is the backend's until the call returns. It may be empty.
struct Buffer {
  std::byte* data;
  size_t bytes;
  size_t count;       // of elements
  const char* dtype;  // torch's name for it, such as "float32"
};

// One for each rank. Their lengths may differ.
using Buffers = std::span<const Buffer>;

// Each method blocks until this rank's part is done, and returns true. One that returns false
// has sent nothing, and does so on every rank: pgsdk then composes the operation from `send` and
// `recv`. An exception fails the group.
//
// Calls come one at a time, without the GIL, in the same order on every rank, and with arguments
// that all ranks agree on.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // The nth send to a peer meets that peer's nth recv from this rank, which is as long.
  virtual bool send(Buffer /*data*/, int /*dst*/) { return false; }
  virtual bool recv(Buffer /*data*/, int /*src*/) { return false; }

  virtual bool allreduce(Buffer /*data*/, Op /*op*/) { return false; }
  virtual bool broadcast(Buffer /*data*/, int /*root*/) { return false; }
  virtual bool reduce(Buffer /*data*/, int /*root*/, Op /*op*/) { return false; }
  virtual bool allgather(Buffers /*outputs*/, Buffer /*input*/) { return false; }
  virtual bool reduce_scatter(Buffer /*output*/, Buffers /*inputs*/, Op /*op*/) { return false; }
  // The list is empty off the root.
  virtual bool gather(Buffers /*outputs*/, Buffer /*input*/, int /*root*/) { return false; }
  virtual bool scatter(Buffer /*output*/, Buffers /*inputs*/, int /*root*/) { return false; }
  virtual bool alltoall(Buffers /*outputs*/, Buffers /*inputs*/) { return false; }

  // Called from another thread once the group has failed. It should make a blocked call throw.
  virtual void abort() noexcept {}
};

}  // namespace pgsdk::plugin
