#pragma once

#include "torch/tensors/tensors.h"

namespace pgsdk {

// Refuses a sparse tensor or an op that `make_sparse_sum` cannot take.
void check_summable(const at::Tensor& tensor, ReduceOp op);
// The operation that sums a sparse COO tensor over all ranks, in place. Each rank gets every rank's
// entries, and adds them up in rank order.
std::shared_ptr<Operation> make_sparse_sum(const at::Tensor& tensor, const Signature& signature,
                                           Membership membership, Tensors& kept);

}  // namespace pgsdk
