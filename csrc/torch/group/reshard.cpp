#include "torch/group/reshard.h"

#include "core/memory/overlap.h"
#include "torch/backends/layouts.h"

namespace pgsdk {
namespace {

struct ReshardMemory {
  ReshardMemory(at::TensorList targets, at::TensorList sources, Tensors& kept) {
    for (const at::Tensor& target : targets)
      written.push_back(target.is_cpu() ? kept.output(target) : backends::layout_of(target));
    for (const at::Tensor& source : sources)
      read.push_back(source.is_cpu() ? kept.input(source) : backends::layout_of(source));
  }

  // An atomic reshard has read all of its sources before it writes a target.
  void check_overlap(bool atomic) const {
    if (overlaps(written))
      refuse("reshard: a target overlaps itself or another, so the result would be undefined.");
    if (!atomic && overlaps(written, read))
      refuse("reshard: a target overlaps a source. Pass atomic=True, or a copy.");
  }

  Arrays written;
  Arrays read;
};

}  // namespace

std::pair<WorkPointer, WorkPointer> reserve_for_reshard(Session& session, at::TensorList targets,
                                                        at::TensorList sources, bool atomic,
                                                        Duration timeout) {
  const Signature signature{CallKind::kBarrier};
  const CallOptions limited(timeout);
  WorkPointer turn = session.issue(signature, limited, [&](Membership membership, Tensors& kept) {
    ReshardMemory memory(targets, sources, kept);
    memory.check_overlap(atomic);
    auto collective =
        std::make_shared<Collective>(membership, signature, atomic ? "atomic_reshard" : "reshard");
    collective->reserve(std::move(memory.written), std::move(memory.read));
    return collective;
  });
  // The transfers keep the reshard's deadline, and can say whom they were waiting for.
  const CallOptions unlimited(Duration{std::chrono::days(20)});
  WorkPointer hold = session.issue(signature, unlimited, [&](Membership membership, Tensors& kept) {
    ReshardMemory memory(targets, sources, kept);
    auto collective = std::make_shared<Collective>(membership, signature, "reshard_transfers");
    collective->reserve(std::move(memory.written), std::move(memory.read));
    collective->silent = true;
    collective->held = true;
    return collective;
  });
  return {std::move(turn), std::move(hold)};
}

}  // namespace pgsdk
