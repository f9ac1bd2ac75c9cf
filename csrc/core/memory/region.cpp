#include "core/memory/region.h"

#include <fcntl.h>
#include <sys/random.h>

#include <array>
#include <new>

#include "core/memory/sealed_file.h"

namespace pgsdk {
namespace {

constexpr std::array kRegionLabels = {"pgsdk-tensors", "pgsdk-outbox", "pgsdk-host"};

}  // namespace

uint64_t random_id() {
  uint64_t id = 0;
  checked(static_cast<int>(getrandom(&id, sizeof(id), 0)), "naming shared memory");
  return id | 1U;
}

Region::Region(size_t bytes, Use use)
    : id_(random_id()),
      use_(use),
      file_(make_sealed_file(kRegionLabels.at(static_cast<size_t>(use)), bytes)),
      mapping_(file_.get(), bytes,
               use == Use::kTensors ? Mapping::Use::kOwnTensors : Mapping::Use::kLink) {
  new (base()) RegionHeader{id_, false};
}

// Peers may keep the file mapped for a while, so its pages are given back here.
Region::~Region() {
  if (inherited() || use_ != Use::kTensors) return;
  reinterpret_cast<RegionHeader*>(base())->retired = true;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, kHeaderBytes,
            static_cast<off_t>(bytes() - kHeaderBytes));
}

}  // namespace pgsdk
