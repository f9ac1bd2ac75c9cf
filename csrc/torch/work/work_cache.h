// Programs make the same calls over and over. A Work that has succeeded and is dropped is kept here
// without its tensors, so that the next call like it need not be built and checked again. Only the
// new tensors' memory is checked.
#pragma once

#include <array>

#include "torch/work/work.h"

namespace pgsdk {

// One for each membership. The GIL guards it.
class WorkCache {
 public:
  // A Work that is like `call`, has its tensors and is ready to be submitted. Otherwise null.
  WorkPointer take(const Call& call);
  // Drops a Work. It is cached if it came with a cache and nothing else refers to it.
  static void drop(WorkPointer work);
  // How often `take` has found a Work.
  uint64_t hits() const { return hits_; }

 private:
  static void keep(WorkPointer work);

  uint64_t hits_ = 0;
  std::array<WorkPointer, 64> works_;  // They are indexed by a hash, so that a miss costs little.
};

}  // namespace pgsdk
