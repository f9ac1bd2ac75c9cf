// Programs make the same calls over and over. A Work that has succeeded and is dropped is kept
// here, without its tensors, so that the next call like it is neither built nor checked again.
// Only what differs is: the tensors' memory, and whether it overlaps.
#pragma once

#include <array>

#include "torch/work/work.h"

namespace pgsdk {

// One for each membership. The GIL guards it.
class WorkCache {
 public:
  // A Work of this form that has these tensors now and is yet to be submitted, or null.
  WorkPointer take(const Form& form, at::TensorList outputs, at::TensorList inputs);
  // Lets go of a Work. It is cached if it came with a cache, and nothing else refers to it.
  static void drop(WorkPointer work);

 private:
  std::array<WorkPointer, 64> works_;  // by hash, so that a search that fails costs little
};

}  // namespace pgsdk
