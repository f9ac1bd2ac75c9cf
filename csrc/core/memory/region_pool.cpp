#include "core/memory/region_pool.h"

#include <algorithm>

#include "core/common/limits.h"

namespace pgsdk {
namespace {

// Each region takes a descriptor, so they are large, and grow with the pool.
constexpr size_t kMinRegionBytes = 64 * kMiB;
constexpr size_t kPage = Region::kHeaderBytes;

}  // namespace

RegionPool::Block::~Block() {
  if (region_->inherited()) return;
  try {
    if (const std::shared_ptr<RegionPool> pool = pool_.lock()) pool->release(*this);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is not used again
  }
}

void RegionPool::Slab::add_gap(size_t offset, size_t length) {
  if (length == 0) return;
  gaps.emplace(offset, length);
  by_length.emplace(length, offset);
}

void RegionPool::Slab::remove_gap(size_t offset, size_t length) {
  gaps.erase(offset);
  by_length.erase({length, offset});
}

std::unique_ptr<RegionPool::Block> RegionPool::allocate(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), kPage);
  const std::scoped_lock lock(mutex_);
  auto slab = std::ranges::find_if(slabs_, [&](const Slab& each) {
    return !each.by_length.empty() && each.by_length.rbegin()->first >= bytes;
  });
  if (slab == slabs_.end()) {
    slabs_.remove_if([](const Slab& each) { return each.blocks == 0; });
    size_t held = 0;
    for (const Slab& each : slabs_) held += each.region->bytes();
    const size_t room = std::max({bytes, kMinRegionBytes, round_down(held / 2, kPage)});
    slab = slabs_.insert(slabs_.end(),
                         {std::make_shared<Region>(kPage + room, Region::Use::kTensors)});
    slab->add_gap(kPage, room);
  }
  const auto [length, offset] = *slab->by_length.lower_bound({bytes, 0});
  slab->remove_gap(offset, length);
  slab->add_gap(offset + bytes, length - bytes);
  ++slab->blocks;
  return std::make_unique<Block>(weak_from_this(), slab->region, offset, bytes);
}

void RegionPool::release(const Block& block) {
  const std::scoped_lock lock(mutex_);
  const auto slab = std::ranges::find(slabs_, block.region_, &Slab::region);
  size_t begin = block.offset_;
  size_t end = begin + block.bytes_;
  if (const auto next = slab->gaps.find(end); next != slab->gaps.end()) {
    end += next->second;
    slab->remove_gap(next->first, next->second);
  }
  if (const auto next = slab->gaps.lower_bound(begin); next != slab->gaps.begin()) {
    if (const auto [offset, length] = *std::prev(next); offset + length == begin) {
      begin = offset;
      slab->remove_gap(offset, length);
    }
  }
  slab->add_gap(begin, end - begin);
  if (--slab->blocks > 0) return;
  slabs_.remove_if([&](const Slab& each) { return each.blocks == 0 && &each != &*slab; });
}

}  // namespace pgsdk
