#pragma once

#include "core/reduce/reducer.h"
#include "torch/group/session.h"

namespace pgsdk {

// Sums a sparse COO tensor over all ranks, in place. Each rank gets every rank's entries, and adds
// them up in rank order.
WorkPointer allreduce_sparse(Session& session, const at::Tensor& tensor, ReduceOp op,
                             Session::Options options);

}  // namespace pgsdk
