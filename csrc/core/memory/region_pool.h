#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "core/memory/region.h"

namespace pgsdk {

// Allocates memory from regions. Freed memory is used again, because its pages are in place and
// peers have it mapped. Of the regions that are wholly free, one is kept. Thread-safe.
class RegionPool : public std::enable_shared_from_this<RegionPool> {
 public:
  // Owns a piece of a region, and may outlive the pool.
  class Block {
   public:
    Block(std::weak_ptr<RegionPool> pool, std::shared_ptr<Region> region, size_t offset,
          size_t bytes)
        : pool_(std::move(pool)), region_(std::move(region)), offset_(offset), bytes_(bytes) {}
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block();

    std::byte* data() const { return region_->base() + offset_; }
    // Null in a forked child, which has the memory but not the file.
    const Region* region() const { return region_->inherited() ? nullptr : region_.get(); }

   private:
    friend RegionPool;

    std::weak_ptr<RegionPool> pool_;
    std::shared_ptr<Region> region_;
    size_t offset_;
    size_t bytes_;
  };

  // Throws std::system_error. A forked child must not call it.
  std::unique_ptr<Block> allocate(size_t bytes);

 private:
  struct Slab {
    std::shared_ptr<Region> region;
    std::map<size_t, size_t> gaps{};                  // From offset to length.
    std::set<std::pair<size_t, size_t>> by_length{};  // The same gaps, as length and offset.
    size_t blocks = 0;

    void add_gap(size_t offset, size_t length);
    void remove_gap(size_t offset, size_t length);
  };

  void release(const Block& block);

  std::mutex mutex_;
  std::list<Slab> slabs_;
};

}  // namespace pgsdk
