#include "torch/backends/compose.h"

#include <ATen/ops/empty.h>

#include "torch/tensors/tensors.h"

namespace pgsdk::backends {
namespace {

class Composer {
 public:
  Composer(Adapter& adapter, const Step& step)
      : adapter_(adapter),
        step_(step),
        rank_(adapter.membership.rank),
        size_(adapter.membership.size) {}

  void run() {
    const Side& output = step_.output;
    const Side& input = step_.input;
    switch (step_.kind) {
      case CallKind::kAllreduce: {
        const TensorVector slices = output.whole.tensor_split(size_);
        reduce_scatter(slices[rank_], slices);
        return exchange(slices, TensorVector(size_, slices[rank_]));
      }
      case CallKind::kBroadcast:
        return broadcast(output.whole);
      case CallKind::kReduce:
        return reduce_scatter(only_at_root(output.whole)[rank_], only_at_root(output.whole));
      case CallKind::kAllgather:
        return exchange(output.pieces, TensorVector(size_, input.whole));
      case CallKind::kReduceScatter:
        return reduce_scatter(output.whole, input.pieces);
      case CallKind::kGather:
      case CallKind::kScatter:
      case CallKind::kAlltoall:
        return exchange(by_rank(output), by_rank(input));
      default:
        throw Unsupported();
    }
  }

 private:
  TensorVector only_at_root(const at::Tensor& tensor) const {
    TensorVector pieces(size_, tensor.narrow(0, 0, 0));
    pieces[step_.root()] = tensor;
    return pieces;
  }

  TensorVector by_rank(const Side& side) const {
    return side.pieces.empty() ? only_at_root(side.whole) : side.pieces;
  }

  void add(std::vector<Step>& steps, CallKind kind, const at::Tensor& tensor, int peer) const {
    if (tensor.numel() > 0) steps.push_back(transfer_step(kind, tensor, peer, step_.deadline));
  }

  void run_in_turn(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      if (!adapter_.run(step)) throw Unsupported();
    }
  }

  // In each round the ranks pair off, and the lower one sends first. So this works even if a send
  // blocks until it is received.
  void exchange(const TensorVector& outputs, const TensorVector& inputs) {
    outputs[rank_].copy_(inputs[rank_]);
    std::vector<Step> steps;
    for (int round = 0; round < size_; ++round) {
      const int peer = (round - rank_ + size_) % size_;
      if (peer > rank_) add(steps, CallKind::kSend, inputs[peer], peer);
      if (peer != rank_) add(steps, CallKind::kRecv, outputs[peer], peer);
      if (peer < rank_) add(steps, CallKind::kSend, inputs[peer], peer);
    }
    if (!adapter_.run_together(steps)) run_in_turn(steps);
  }

  // It goes down a binomial tree.
  void broadcast(const at::Tensor& tensor) {
    const int own = (rank_ - step_.root() + size_) % size_;
    const auto rank_of = [&](int index) { return (index + step_.root()) % size_; };
    std::vector<Step> steps;
    for (int reach = 1; reach < size_; reach *= 2) {
      if (own < reach && own + reach < size_)
        add(steps, CallKind::kSend, tensor, rank_of(own + reach));
      if (own >= reach && own < 2 * reach)
        add(steps, CallKind::kRecv, tensor, rank_of(own - reach));
    }
    run_in_turn(steps);
  }

  void reduce_scatter(const at::Tensor& output, const TensorVector& inputs) {
    const at::Tensor operands = at::empty({size_, output.numel()}, output.options());
    exchange(operands.unbind(), inputs);
    if (output.numel() == 0) return;
    const at::Tensor on_host = operands.cpu();
    auto* first = static_cast<std::byte*>(on_host.data_ptr());
    std::vector<const std::byte*> rows(size_);
    for (size_t rank = 0; rank < rows.size(); ++rank) rows[rank] = first + (rank * output.nbytes());
    Reducer(dtype_of(output.scalar_type()), step_.op)(first, rows, output.nbytes());
    output.copy_(on_host[0]);
  }

  Adapter& adapter_;
  const Step& step_;
  int rank_;
  int size_;
};

}  // namespace

void perform(Adapter& adapter, const Step& step) {
  // Backends need not know an average of integers.
  const bool ours = step.op == ReduceOp::kAvg &&
                    c10::isIntegralType(step.output.whole.scalar_type(), /*includeBool=*/false);
  if (ours || !adapter.run(step)) Composer(adapter, step).run();
}

}  // namespace pgsdk::backends
