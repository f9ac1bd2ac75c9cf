#pragma once

#include <array>
#include <memory>

#include "core/common/limits.h"
#include "core/common/thread_pool.h"
#include "core/memory/copy.h"
#include "core/transport/outbox.h"

namespace pgsdk {

// The memory and the threads that a rank moves chunks with. Not thread-safe.
class Workspace {
 public:
  Outbox& outbox(Lane lane) { return outboxes_[static_cast<size_t>(lane)]; }
  // Two chunks, for packing strided tensors. Nothing stays in them from one step to the next.
  std::byte* scratch() const { return scratch_.get(); }

  void copy(std::byte* to, Bytes from, Target target = Target::kCached) {
    pool.for_each_slice(from.size(), [&](size_t offset, size_t length) {
      copy_chunk(to + offset, from.data() + offset, length, target);
    });
  }
  // Takes the next `length` bytes of `source`, and puts them at `to`.
  void pack(std::byte* to, Cursor& source, size_t length, Target target = Target::kCached) {
    if (const Bytes bytes = source.read(length, to); bytes.data() != to) copy(to, bytes, target);
  }

  ThreadPool pool;

 private:
  // Each lane has its own, so that a send never waits for a collective that a peer has yet to call.
  std::array<Outbox, kLaneCount> outboxes_{Outbox(Lane::kCollective), Outbox(Lane::kMessage)};
  std::unique_ptr<std::byte[]> scratch_ =
      std::make_unique_for_overwrite<std::byte[]>(2 * kMaxChunk);
};

}  // namespace pgsdk
