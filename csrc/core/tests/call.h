// Random calls, with their results worked out by a plain reference.
#pragma once

#include <chrono>
#include <list>

#include "core/collectives/collective.h"
#include "core/p2p/transfer.h"
#include "core/tests/tensor.h"

namespace pgsdk::test {

using namespace std::chrono_literals;
using Ranks = std::vector<int>;

// Makes one rank's collective, with the methods of a group, and puts it in `made`.
struct Caller {
  Collective& make(const Signature& signature, Arrays outputs = {}, Arrays inputs = {},
                   const std::optional<Splits>& splits = {});
  Collective& barrier() { return make({}); }
  Collective& allreduce(Arrays arrays, ReduceOp op) {
    return make({CallKind::kAllreduce, op}, arrays);
  }
  Collective& broadcast(Arrays arrays, int root) {
    return make({.kind = CallKind::kBroadcast, .peer = root}, arrays);
  }
  Collective& reduce(Arrays arrays, int root, ReduceOp op) {
    return make({CallKind::kReduce, op, root}, arrays);
  }
  Collective& allgather(Arrays wide, Array input) {
    return make({CallKind::kAllgather}, wide, {input});
  }
  Collective& reduce_scatter(Array output, Arrays wide, ReduceOp op) {
    return make({CallKind::kReduceScatter, op}, {output}, wide);
  }
  Collective& gather(Arrays wide, Array input, int root) {
    return make({.kind = CallKind::kGather, .peer = root}, wide, {input});
  }
  Collective& scatter(Array output, Arrays wide, int root) {
    return make({.kind = CallKind::kScatter, .peer = root}, {output}, wide);
  }
  Collective& alltoall(Arrays outputs, Arrays inputs, const std::optional<Splits>& splits = {}) {
    return make({CallKind::kAlltoall}, outputs, inputs, splits);
  }

  Membership membership;
  std::shared_ptr<Operation>& made;
};

// One rank's operation, and the tensors that it owns.
struct Call {
  Tensor& add(Random& random, DType dtype, const Shape& shape);
  Caller collective(Membership membership) { return {membership, operation}; }
  Tensor& transfer(Random& random, Operation::Type type, Membership membership,
                   std::optional<int64_t> peer, int tag, DType dtype, const Shape& shape);

  // Once it has ended: checks the result of a success, and reuses the tensors.
  void retire(SharedFailure outcome);

  bool wrote_nothing = false;  // before it was retired
  bool retired = false;
  SharedFailure failure;

  std::shared_ptr<Operation> operation;
  std::list<Tensor> tensors;
};

using Calls = std::vector<std::shared_ptr<Call>>;

enum class Kind : uint8_t {
  kBarrier,
  kAllreduce,
  kBroadcast,
  kReduce,
  kAllgather,
  kReduceScatter,
  kGather,
  kScatter,
  kAlltoallLists,
  kAlltoallSplits,
};
inline constexpr int kKindCount = 10;

Calls new_calls(int count);
// One call for each rank. `most` bounds the elements of a piece. Floats are left out unless they
// are added `in_rank_order`, as they are on one host of few ranks.
Calls random_collective(Random& random, int size, int most, std::optional<Kind> kind = {},
                        bool in_rank_order = true);
// A host for each rank: all on one, each on its own, or anything between.
Ranks random_hosts(Random& random, int size);
// A send, and then its recv.
Calls random_transfer(Random& random, int size, int from, int to, int tag, const Shape& shape,
                      bool from_any = false);

void check_success(const SharedFailure& failure);
void check_failure(const SharedFailure& failure, Cause cause, const Ranks& ranks,
                   const std::string& words = "");

}  // namespace pgsdk::test
