#include "core/protocol/operation.h"

namespace pgsdk {
namespace {

// It is made ahead, as ending an operation must not fail.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the module could not load at all then
const SharedFailure& kFreedMemory = *new SharedFailure(std::make_shared<const Failure>(
    Cause::kUsage,
    "the storage of a tensor was freed, resized or moved while its operation was pending. The "
    "operation went on in the old memory, and the group is still usable. Wait for it first."));

}  // namespace

void refuse_unwritten(const Operation& writer) {
  refuse("a tensor shares memory with " + writer.describe() +
         ", which is still pending and is yet to write it. Wait for that first, or pass another "
         "tensor.");
}

void Operation::list_accesses(Accesses& accesses) const {
  list_own_accesses(accesses);
  if (before) before->list_accesses(accesses);
  if (after) after->list_accesses(accesses);
}

void Operation::blame_freed_memory() noexcept {
  if (!failure_) failure_ = kFreedMemory;
}

void Operation::drop_extras() noexcept {
  if (use) use->release();
  use.reset();
  before.reset();
  after.reset();
}

}  // namespace pgsdk
