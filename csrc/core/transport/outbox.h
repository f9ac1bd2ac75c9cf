#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/common/limits.h"
#include "core/memory/region.h"
#include "core/transport/link.h"

namespace pgsdk {

// Shared memory in which a rank stages chunks for the peers on its host. A chunk is written once
// for any number of readers, and the room goes to whichever links are busy, whatever the size
// of the group. The memory is made on first use. Not thread-safe.
class Outbox {
 public:
  // Set by `python -m pgsdk bench --ranks 8,16,32`. A larger outbox needs fewer switches between
  // ranks that share a core, but pushes more of the others' outboxes out of the cache.
  static constexpr size_t kCapacity = kMiB;

  explicit Outbox(Lane lane) : lane_(lane) {}

  // Has the next `reserve` first free the chunks that all their readers have read. That costs a
  // look at each reader, so call this once for each pass over the peers.
  void start_pass() { reclaimed_ = false; }
  // Room for a chunk that each of `readers` can be sent now, or null. The lowest room is taken, so
  // that small operations stay in the cache.
  std::byte* reserve(std::span<SharedMemory* const> readers, size_t length);
  // Sends the chunk that was just reserved and filled. Call it once for each reader.
  void send(SharedMemory& reader, const Head& head, size_t length);

 private:
  // A frame that refers to the bytes from `begin` to `end`.
  struct Lease {
    size_t begin;
    size_t end;
    const SharedMemory* reader;
    uint32_t number;
  };

  bool open();
  void reclaim();
  std::byte* room() const { return region_->base() + Region::kHeaderBytes + free_from_; }

  Lane lane_;
  std::shared_ptr<Region> region_;
  bool unavailable_ = false;
  bool reclaimed_ = false;
  std::vector<Lease> leases_;  // They are sorted by `begin`.
  // The search for room has passed this many leases, and goes on from this offset.
  size_t passed_ = 0;
  size_t free_from_ = 0;
};

}  // namespace pgsdk
