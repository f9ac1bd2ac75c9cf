// What torch's call forms allow and ours do not: a list of copies, and tensors that share memory.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <list>
#include <vector>

#include "torch/group/session.h"

namespace pgsdk {

// Refuses PREMUL_SUM, which the caller must turn into a sum with a factor.
ReduceOp reduce_op_from_torch(c10d::ReduceOp::RedOpType op);

// Issues the call with these tensors in place of the caller's, and with any staged copies.
using IssueWith = c10::function_ref<WorkPointer(at::TensorList, const Staged*)>;

// To torch, a list holds copies of one tensor, as if each were on a rank of its own.
c10::intrusive_ptr<c10d::Work> allreduce_copies(at::TensorList copies, ReduceOp op,
                                                IssueWith issue);
WorkPointer broadcast_copies(at::TensorList copies, int64_t root_tensor, IssueWith issue);
void check_root_tensor(at::TensorList copies, int64_t root_tensor);

// Tensors that overlap are all read before any is written.
WorkPointer allreduce_overlapping(Session& session, at::TensorList tensors, IssueWith issue);

// Makes a call read a copy of each input that its outputs overlap, unless it works in place. The
// lists that it returns last as long as it and their arguments do.
class SeparateInputs {
 public:
  using List = at::TensorList;

  explicit SeparateInputs(Session& session) : session_(session) {}

  List of(List inputs, List outputs);
  List of_gather(const at::Tensor& input, List wide) {
    return in_place(wide, input) ? List(input) : of(input, wide);
  }
  List of_scatter(List wide, const at::Tensor& output) {
    return in_place(wide, output) ? wide : of(wide, output);
  }
  // The copies that the call must be given, once its inputs have been through the methods above.
  const Staged* staged() const { return staged_.before.empty() ? nullptr : &staged_; }

 private:
  bool in_place(List wide, const at::Tensor& narrow) const;

  Session& session_;
  Staged staged_;
  std::list<std::vector<at::Tensor>> lists_;
};

}  // namespace pgsdk
