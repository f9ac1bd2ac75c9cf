#include "torch/group/call_forms.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <compare>

namespace pgsdk {
namespace {

// The range of its storage that a CPU tensor spans. For any other tensor it is empty.
struct Reach {
  explicit Reach(const at::Tensor& tensor) {
    const bool dense = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested();
    if (!dense || !tensor.is_cpu() || !tensor.has_storage() || tensor.numel() == 0) return;
    storage = tensor.storage().unsafeGetStorageImpl();
    begin = tensor.storage_offset() * tensor.itemsize();
    end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                           tensor.storage_offset());
  }

  bool meets(const Reach& other) const {
    return storage == other.storage && begin < other.end && other.begin < end;
  }
  auto operator<=>(const Reach& other) const = default;

  const void* storage = nullptr;
  size_t begin = 0;
  size_t end = 0;
};

at::Tensor room_for(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

void check_copies(at::TensorList copies) {
  for (const at::Tensor& copy : copies) {
    if (copy.sizes() == copies[0].sizes() && copy.options().type_equal(copies[0].options()))
      continue;
    refuse(
        "with torch's options, a list holds copies of one tensor, but these differ in shape, "
        "dtype or device. Leave out the options for one fused operation on several tensors.");
  }
}

// Sparse sums are written outside of the operations' turns in any case.
c10::intrusive_ptr<c10d::Work> sum_sparse(at::TensorList copies, IssueWith issue) {
  using Future = c10::ivalue::Future;
  const auto type = c10::ListType::ofTensors();
  c10::List<c10::intrusive_ptr<Future>> sums(c10::FutureType::create(type));
  for (const at::Tensor& copy : copies) sums.push_back(issue(copy, nullptr)->getFuture());
  const auto add_up = [all = copies.vec()](Future& done) {
    done.value();  // This throws the error of any part.
    const c10::InferenceMode inference(all[0].is_inference());
    const at::NoGradGuard no_grad;
    at::Tensor total = all[0];
    for (size_t i = 1; i < all.size(); ++i) total = total.add(all[i]).coalesce();
    for (const at::Tensor& copy : all) copy.copy_(total);
    return c10::IValue(all);
  };
  return c10d::Work::create_from_future(c10::collectAll(sums)->then(add_up, type));
}

}  // namespace

ReduceOp reduce_op_from_torch(c10d::ReduceOp::RedOpType op) {
  static_assert(static_cast<int>(ReduceOp::kBxor) == c10d::ReduceOp::BXOR, "the same order");
  if (op >= kReduceOpCount) {
    refuse(
        "PREMUL_SUM works only through torch's all_reduce and reduce_scatter functions. Scale the "
        "tensor, then sum.");
  }
  return static_cast<ReduceOp>(op);
}

c10::intrusive_ptr<c10d::Work> allreduce_copies(at::TensorList copies, ReduceOp op,
                                                IssueWith issue) {
  if (copies.size() < 2) return issue(copies, nullptr);
  check_copies(copies);
  // Gloo divides only the first, and only by the number of ranks.
  if (op == ReduceOp::kAvg) refuse("AVG takes no list of several copies. Use SUM, and divide.");
  if (copies[0].is_sparse()) return sum_sparse(copies, issue);
  const at::Tensor total = room_for(copies[0]);
  Staged staged{{{copies.vec(), total, op}}, {}, copies.vec()};
  for (const at::Tensor& copy : copies) staged.after.push_back({{total}, copy});
  return issue(total, &staged);
}

void check_root_tensor(at::TensorList copies, int64_t root_tensor) {
  if (copies.empty() || (root_tensor >= 0 && std::cmp_less(root_tensor, copies.size()))) return;
  refuse("rootTensor is " + std::to_string(root_tensor) + ", but the list has " +
         std::to_string(copies.size()) + " tensors.");
}

WorkPointer broadcast_copies(at::TensorList copies, int64_t root_tensor, IssueWith issue) {
  check_root_tensor(copies, root_tensor);
  if (copies.size() < 2) return issue(copies, nullptr);
  check_copies(copies);
  const at::Tensor& chosen = copies[root_tensor];
  Staged staged{{}, {}, copies.vec()};
  for (const at::Tensor& copy : copies) {
    if (!copy.is_same(chosen)) staged.after.push_back({{chosen}, copy});
  }
  return issue(chosen, &staged);
}

WorkPointer allreduce_overlapping(Session& session, at::TensorList tensors, IssueWith issue) {
  std::vector<Reach> reaches(tensors.begin(), tensors.end());
  std::ranges::sort(reaches);
  const bool apart = std::ranges::adjacent_find(reaches, &Reach::meets) == reaches.end();
  if (apart || !session.native_on_cpu()) return issue(tensors, nullptr);
  Staged staged{{}, {}, tensors.vec()};
  std::vector<at::Tensor> rooms;
  for (const at::Tensor& tensor : tensors) {
    rooms.push_back(room_for(tensor));
    staged.before.push_back({{tensor}, rooms.back()});
    staged.after.push_back({{rooms.back()}, tensor});
  }
  return issue(rooms, &staged);
}

at::TensorList SeparateInputs::of(List inputs, List outputs) {
  if (!session_.native_on_cpu()) return inputs;
  const c10::SmallVector<Reach, 8> written(outputs.begin(), outputs.end());
  std::vector<at::Tensor>* changed = nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Reach read(inputs[i]);
    if (std::ranges::none_of(written, [&](const Reach& each) { return each.meets(read); }))
      continue;
    if (changed == nullptr) changed = &lists_.emplace_back(inputs.vec());
    (*changed)[i] = room_for(inputs[i]);
    staged_.before.push_back({{inputs[i]}, (*changed)[i]});
  }
  return changed != nullptr ? List(*changed) : inputs;
}

// Whether `narrow` is this rank's own piece of `wide`.
bool SeparateInputs::in_place(List wide, const at::Tensor& narrow) const {
  const size_t rank = session_.membership().rank;
  const Reach own(narrow);
  if (own.storage == nullptr || wide.empty()) return false;
  if (wide.size() > 1) {
    return rank < wide.size() && Reach(wide[rank]) == own &&
           wide[rank].strides() == narrow.strides();
  }
  const Reach whole(wide[0]);
  return whole.storage == own.storage && wide[0].is_contiguous() && narrow.is_contiguous() &&
         own.begin == whole.begin + (rank * narrow.nbytes());
}

}  // namespace pgsdk
