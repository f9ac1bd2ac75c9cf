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

// One rank's operation, and the tensors that it owns.
struct Call {
  Tensor& add(Random& random, DType dtype, const Shape& shape);
  Collective& collective(Place place);
  Tensor& transfer(Random& random, Operation::Type type, Place place, std::optional<int64_t> peer,
                   int tag, DType dtype, const Shape& shape);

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
