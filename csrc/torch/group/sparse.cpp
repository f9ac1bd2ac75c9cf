#include "torch/group/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <c10/core/InferenceMode.h>

#include <mutex>

#include "core/collectives/collective.h"
#include "core/collectives/object_exchange.h"
#include "core/common/text.h"
#include "torch/serialize/manifest.h"
#include "torch/util/gil.h"

namespace pgsdk {
namespace {

// Narrower floats are added up as float32, and rounded once.
at::ScalarType accumulator_of(at::ScalarType type) {
  return c10::isReducedFloatingType(type) ? at::kFloat : type;
}

// Each rank's object has no manifest, and two segments: the indices and the values.
class SparseSum final : public ResultBuilder {
 public:
  SparseSum(at::Tensor tensor, ReduceOp op, int rank)
      : tensor_(std::move(tensor)), op_(op), rank_(rank), given_values_(tensor_._values()) {
    const WithoutGil released;
    const at::NoGradGuard no_grad;
    const bool rounds = accumulator_of(tensor_.scalar_type()) != tensor_.scalar_type();
    const at::Tensor own = rounds ? tensor_ : tensor_.coalesce();
    indices = own._indices().cpu();
    values = own._values().cpu();
  }

  SharedFailure settle() override {
    const WithoutGil released;  // Releasing tensors under the lock may need the GIL.
    const std::scoped_lock lock(mutex_);
    if (serialized.empty()) return failure_;
    try {
      add_up();
    } catch (const Failure& failure) {
      failure_ = std::make_shared<const Failure>(failure);
    } catch (const c10::Error& error) {
      failure_ = std::make_shared<const Failure>(Cause::kUsage, error.what_without_backtrace());
    }
    serialized.clear();
    return failure_;
  }

  at::Tensor indices;
  at::Tensor values;
  ObjectExchange::Objects serialized;

 private:
  std::pair<at::Tensor, at::Tensor> entries_of(int origin) const {
    if (origin == rank_) return {indices, values};
    const auto misfit = [&] {
      return Failure(Cause::kPeer,
                     "allreduce: the entries of " + name_rank(origin) + " do not fit a sparse " +
                         "tensor of the shape " + format_shape(tensor_.sizes()) + " with " +
                         std::to_string(indices.size(0)) + " sparse dimensions. Check its indices.",
                     {origin});
    };
    const std::vector<at::Tensor> segments = manifest::segments_of(*serialized[origin]);
    if (segments.size() != 2) throw misfit();
    std::vector<int64_t> shape = values.sizes().vec();
    shape[0] = segments[0].numel() / (indices.size(0) * indices.element_size());
    if (segments[0].numel() != shape[0] * indices.size(0) * indices.element_size() ||
        segments[1].numel() != c10::multiply_integers(shape) * values.element_size()) {
      throw misfit();
    }
    return {segments[0].view(at::kLong).view({indices.size(0), shape[0]}),
            segments[1].view(values.scalar_type()).view(shape)};
  }

  void check_range(const at::Tensor& rows, int origin) const {
    for (int64_t d = 0; d < rows.size(0) && rows.size(1) > 0; ++d) {
      const auto [least, most] = rows[d].aminmax();
      if (least.item<int64_t>() >= 0 && most.item<int64_t>() < tensor_.size(d)) continue;
      throw Failure(Cause::kUsage,
                    "allreduce: the sparse tensor of " + name_rank(origin) +
                        " has an index outside its shape " + format_shape(tensor_.sizes()) +
                        ". No tensor was changed.",
                    {origin});
    }
  }

  void add_up() {
    const c10::InferenceMode inference(tensor_.is_inference());
    const at::NoGradGuard no_grad;
    if (tensor_._values().const_data_ptr() != given_values_.const_data_ptr()) {
      refuse(
          "allreduce: a sparse tensor changed while it was being reduced. Wait for one operation "
          "on it before starting the next.");
    }
    std::vector<at::Tensor> all_indices;
    std::vector<at::Tensor> all_values;
    for (int origin = 0; std::cmp_less(origin, serialized.size()); ++origin) {
      auto [rows, operands] = entries_of(origin);
      check_range(rows, origin);
      all_indices.push_back(std::move(rows));
      all_values.push_back(std::move(operands));
    }
    const at::Tensor operands = at::cat(all_values).to(accumulator_of(values.scalar_type()));
    const at::Tensor sum =
        at::_sparse_coo_tensor_unsafe(at::cat(all_indices, 1), operands, tensor_.sizes(),
                                      operands.options().layout(at::kSparse))
            .coalesce();
    if (op_ == ReduceOp::kAvg) sum._values().div_(static_cast<int64_t>(serialized.size()));
    // Below autograd, which does not see the writes of dense collectives either.
    const at::AutoDispatchBelowADInplaceOrView unseen;
    tensor_.copy_(sum.to(tensor_.device(), tensor_.scalar_type()));
  }

  at::Tensor tensor_;
  ReduceOp op_;
  int rank_;
  at::Tensor given_values_;
  std::mutex mutex_;
  SharedFailure failure_;
};

}  // namespace

void check_summable(const at::Tensor& tensor, ReduceOp op) {
  const at::ScalarType type = tensor.scalar_type();
  if (op != ReduceOp::kSum && op != ReduceOp::kAvg) {
    refuse("a sparse tensor takes only the ops sum and avg, not " + std::string(name_of(op)) + ".");
  }
  if (op == ReduceOp::kAvg && c10::isIntegralType(type, /*includeBool=*/true)) {
    refuse("avg needs floats. Use sum, and divide.");
  }
  if (tensor.sparse_dim() == 0 || tensor.is_meta()) {
    refuse("a sparse tensor needs data, and at least one sparse dimension.");
  }
}

std::shared_ptr<Operation> make_sparse_sum(const at::Tensor& tensor, const Signature& signature,
                                           Membership membership, Tensors& kept) {
  auto sum = std::make_unique<SparseSum>(tensor, signature.op, membership.rank);
  const Arrays own = {kept.input(sum->indices), kept.input(sum->values)};
  for (int origin = 0; origin < membership.size; ++origin) {
    sum->serialized.push_back(origin == membership.rank
                                  ? std::make_shared<SerializedObject>("", own)
                                  : std::make_shared<SerializedObject>());
  }
  auto collective = std::make_shared<Collective>(membership, signature, "sparse allreduce");
  const std::string dense = format_shape(tensor.sizes().slice(tensor.sparse_dim()));
  collective->describe_sparse(own[1].dtype,
                              format_shape(tensor.sizes()) + " with values of " + dense);
  collective->objects = std::make_unique<ObjectExchange>(membership, sum->serialized);
  kept.add_result(tensor);
  kept.builder = std::move(sum);
  return collective;
}

}  // namespace pgsdk
