#include "core/region_pool.h"

#include <algorithm>

#include "core/limits.h"

namespace pgsdk {
namespace {

// Each region takes a descriptor, so they are large, and grow with the pool.
constexpr size_t kLeastRegionBytes = 64 * kMiB;
constexpr size_t kPage = Region::kHeaderBytes;

}  // namespace

RegionPool::Block::~Block() {
  if (region_->inherited()) return;
  if (const std::shared_ptr<RegionPool> pool = pool_.lock()) pool->release(*this);
}

std::unique_ptr<RegionPool::Block> RegionPool::allocate(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), kPage);
  const std::scoped_lock lock(mutex_);
  const auto fits = [&](const auto& gap) { return gap.second >= bytes; };
  auto slab = std::ranges::find_if(
      slabs_, [&](const Slab& each) { return std::ranges::any_of(each.gaps, fits); });
  if (slab == slabs_.end()) {
    slabs_.remove_if([](const Slab& each) { return each.blocks == 0; });
    size_t held = 0;
    for (const Slab& each : slabs_) held += each.region->bytes();
    const size_t room = std::max({bytes, kLeastRegionBytes, round_down(held / 2, kPage)});
    slab = slabs_.insert(slabs_.end(), {std::make_shared<Region>(kPage + room), {{kPage, room}}});
  }
  const auto [offset, length] = *std::ranges::find_if(slab->gaps, fits);
  slab->gaps.erase(offset);
  if (length > bytes) slab->gaps.emplace(offset + bytes, length - bytes);
  ++slab->blocks;
  return std::make_unique<Block>(weak_from_this(), slab->region, offset, bytes);
}

void RegionPool::release(const Block& block) {
  const std::scoped_lock lock(mutex_);
  const auto slab = std::ranges::find(slabs_, block.region_, &Slab::region);
  auto& gaps = slab->gaps;
  const auto merge_with_next = [&](auto gap) {
    const auto next = std::next(gap);
    if (next == gaps.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps.erase(next);
  };
  const auto freed = gaps.emplace(block.offset_, block.bytes_).first;
  merge_with_next(freed);
  if (freed != gaps.begin()) merge_with_next(std::prev(freed));
  if (--slab->blocks > 0) return;
  slabs_.remove_if([&](const Slab& each) { return each.blocks == 0 && &each != &*slab; });
}

}  // namespace pgsdk
