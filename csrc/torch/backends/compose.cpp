#include "torch/backends/compose.h"

#include <ATen/ATen.h>

#include "torch/util/tensors.h"

namespace pgsdk::backends {
namespace {

class Composer {
 public:
  Composer(Carrier& carrier, const Step& step)
      : carrier_(carrier), step_(step), rank_(carrier.place.rank), size_(carrier.place.size) {}

  void run() {
    const Side& output = step_.output;
    const Side& input = step_.input;
    switch (step_.kind) {
      case Kind::kAllreduce: {
        const TensorVector slices = output.whole.tensor_split(size_);
        reduce_scatter(slices[rank_], slices);
        return trade(slices, TensorVector(size_, slices[rank_]));
      }
      case Kind::kBroadcast:
        return broadcast(output.whole);
      case Kind::kReduce:
        return reduce_scatter(only_at_root(output.whole)[rank_], only_at_root(output.whole));
      case Kind::kAllgather:
        return trade(output.pieces, TensorVector(size_, input.whole));
      case Kind::kReduceScatter:
        return reduce_scatter(output.whole, input.pieces);
      case Kind::kGather:
      case Kind::kScatter:
      case Kind::kAlltoall:
        return trade(by_rank(output), by_rank(input));
      default:
        throw Lacking();
    }
  }

 private:
  TensorVector only_at_root(const at::Tensor& tensor) const {
    TensorVector pieces(size_, tensor.narrow(0, 0, 0));
    pieces[step_.peer] = tensor;
    return pieces;
  }

  TensorVector by_rank(const Side& side) const {
    return side.pieces.empty() ? only_at_root(side.whole) : side.pieces;
  }

  void move(Kind kind, const at::Tensor& tensor, int peer) {
    if (tensor.numel() == 0) return;
    Step step{kind, {}, {}, ReduceOp::kSum, peer, step_.deadline};
    (kind == Kind::kSend ? step.input : step.output).whole = tensor;
    if (!carrier_.run(step)) throw Lacking();
  }

  // In each round the ranks pair off, and the lower sends first, so a send may block until it is
  // received.
  void trade(const TensorVector& outputs, const TensorVector& inputs) {
    for (int round = 0; round < size_; ++round) {
      const int peer = (round - rank_ + size_) % size_;
      if (peer == rank_) outputs[peer].copy_(inputs[peer]);
      if (peer > rank_) move(Kind::kSend, inputs[peer], peer);
      if (peer != rank_) move(Kind::kRecv, outputs[peer], peer);
      if (peer < rank_) move(Kind::kSend, inputs[peer], peer);
    }
  }

  // Down a binomial tree.
  void broadcast(const at::Tensor& tensor) {
    const int own = (rank_ - step_.peer + size_) % size_;
    const auto rank_of = [&](int place) { return (place + step_.peer) % size_; };
    for (int reach = 1; reach < size_; reach *= 2) {
      if (own < reach && own + reach < size_) move(Kind::kSend, tensor, rank_of(own + reach));
      if (own >= reach && own < 2 * reach) move(Kind::kRecv, tensor, rank_of(own - reach));
    }
  }

  void reduce_scatter(const at::Tensor& output, const TensorVector& inputs) {
    const at::Tensor terms = at::empty({size_, output.numel()}, output.options());
    trade(terms.unbind(), inputs);
    if (output.numel() == 0) return;
    const at::Tensor on_host = terms.cpu();
    auto* first = static_cast<std::byte*>(on_host.data_ptr());
    std::vector<const std::byte*> rows(size_);
    for (size_t rank = 0; rank < rows.size(); ++rank) rows[rank] = first + (rank * output.nbytes());
    Reducer(dtype_of(output.scalar_type()), step_.op)(first, rows, output.nbytes());
    output.copy_(on_host[0]);
  }

  Carrier& carrier_;
  const Step& step_;
  int rank_;
  int size_;
};

}  // namespace

void perform(Carrier& carrier, const Step& step) {
  // Backends need not know an average of integers.
  const bool ours = step.op == ReduceOp::kAvg &&
                    c10::isIntegralType(step.output.whole.scalar_type(), /*includeBool=*/false);
  if (ours || !carrier.run(step)) Composer(carrier, step).run();
}

}  // namespace pgsdk::backends
