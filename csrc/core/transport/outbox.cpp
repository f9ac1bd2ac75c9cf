#include "core/transport/outbox.h"

#include <system_error>
#include <utility>

namespace pgsdk {

void Outbox::reclaim() {
  std::erase_if(leases_,
                [&](const Lease& lease) { return lease.reader->has_read(lane_, lease.number); });
  passed_ = free_from_ = 0;
}

bool Outbox::open() {
  if (region_ || unavailable_) return !unavailable_;
  try {
    region_ = std::make_shared<Region>(Region::kHeaderBytes + kCapacity, Region::Use::kOutbox);
  } catch (const std::system_error&) {
    unavailable_ = true;  // The links' own buffers are slower, but need no descriptor.
  }
  return !unavailable_;
}

std::byte* Outbox::reserve(std::span<SharedMemory* const> readers, size_t length) {
  if (!std::exchange(reclaimed_, true)) reclaim();
  for (; passed_ < leases_.size() && leases_[passed_].begin < free_from_ + length; ++passed_) {
    free_from_ = std::max(free_from_, leases_[passed_].end);
  }
  if (free_from_ + length > kCapacity || !open()) return nullptr;
  // A frame that has been sent must get its lease, so that needs no memory.
  if (const size_t count = leases_.size() + readers.size(); count > leases_.capacity()) {
    leases_.reserve(2 * count);
  }
  const auto is_ready = [&](SharedMemory* reader) { return reader->can_refer(lane_, *region_); };
  return std::ranges::all_of(readers, is_ready) ? room() : nullptr;
}

void Outbox::send(SharedMemory& reader, const Head& head, size_t length) {
  const uint32_t number = reader.refer(lane_, head, {room(), length}, *region_);
  leases_.insert(leases_.begin() + static_cast<ptrdiff_t>(passed_),
                 {free_from_, free_from_ + round_up(length, kCacheLine), &reader, number});
}

}  // namespace pgsdk
