// An operation on its way to a backend other than the native one for the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "core/collectives/collective.h"
#include "core/p2p/transfer.h"

namespace pgsdk::backends {

using TensorVector = std::vector<at::Tensor>;

enum class Kind : uint8_t {
  kAllreduce,
  kBroadcast,
  kReduce,
  kAllgather,
  kReduceScatter,
  kGather,
  kScatter,
  kAlltoall,
  kSend,
  kRecv,
  kBarrier,
};

// The method's name, in a group and in a backend.
const char* method_of(Kind kind);

// Where a tensor lies, on whatever device. The address is not to be followed.
Array outline_of(const at::Tensor& tensor);

struct Call {
  // An operation in place has only outputs.
  struct Part {
    TensorVector outputs;
    TensorVector inputs;
  };
  struct Splits {
    std::vector<int64_t> output;
    std::vector<int64_t> input;
  };

  Kind kind;
  std::vector<Part> parts;  // several if fused
  ReduceOp op = ReduceOp::kSum;
  std::optional<int64_t> peer = std::nullopt;  // or root
  int64_t tag = 0;
  std::optional<Splits> splits = std::nullopt;  // of an alltoall of two tensors
  bool restore = false;
  at::Tensor factor = {};  // if defined, what the inputs of a sum are multiplied by

  bool is_transfer() const { return kind == Kind::kSend || kind == Kind::kRecv; }
  // Refuses tensors on several devices.
  at::Device device() const;
  TensorVector outputs() const;

  // The call as the native backend would take it, so with the same refusals, digest and words.
  // It must move no data.
  std::shared_ptr<Collective> as_collective(Place place) const;
  std::shared_ptr<Transfer> as_transfer(Place place) const;
};

}  // namespace pgsdk::backends
