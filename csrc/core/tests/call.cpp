#include "core/tests/call.h"

#include <bit>

#include "core/collectives/topology.h"

namespace pgsdk::test {
namespace {

constexpr Duration kTimeout = 60s;

uint64_t combine(DType dtype, ReduceOp op, uint64_t a, uint64_t b) {
  if (op == ReduceOp::kBxor) return a ^ b;
  if (op == ReduceOp::kMax && dtype != kFloat32) return std::max(a, b);
  if (dtype != kFloat32) return a + b;
  const auto x = std::bit_cast<float>(static_cast<uint32_t>(a));
  const auto y = std::bit_cast<float>(static_cast<uint32_t>(b));
  return std::bit_cast<uint32_t>(op == ReduceOp::kMax ? std::max(x, y) : x + y);
}

void accumulate(Values& total, const Values& operands, DType dtype, ReduceOp op) {
  if (total.empty()) return void(total = operands);
  for (size_t i = 0; i < total.size(); ++i) total[i] = combine(dtype, op, total[i], operands[i]);
}

Values slice(const Values& values, size_t offset, size_t count) {
  return {values.begin() + offset, values.begin() + offset + count};
}

// Makes every rank's call of one collective.
class Builder {
 public:
  Builder(Random& random, int size, int most, bool floats)
      : random_(random), size_(size), most_(most), floats_(floats) {}

  Calls build(Kind kind) {
    if (kind == Kind::kBarrier) {
      for (int rank = 0; rank < size_; ++rank) collective(rank).barrier();
    } else if (kind <= Kind::kReduce) {
      fused(kind);
    } else if (kind == Kind::kAllgather || kind == Kind::kGather) {
      gathering(kind == Kind::kAllgather);
    } else if (kind == Kind::kReduceScatter || kind == Kind::kScatter) {
      scattering(kind == Kind::kReduceScatter);
    } else {
      kind == Kind::kAlltoallLists ? alltoall_lists() : alltoall_splits();
    }
    return calls_;
  }

 private:
  Caller collective(int rank) { return calls_[rank]->collective({rank, size_}); }
  Tensor& add(int rank, const Shape& shape) { return calls_[rank]->add(random_, dtype_, shape); }

  DType any_dtype() {
    const DType dtype = random_dtype(random_);
    return dtype == kFloat32 && !floats_ ? kUint32 : dtype;
  }

  void fused(Kind kind) {
    std::vector<Arrays> arrays(size_);
    for (int left = random_.pick({1, 1, 2, 5}); left > 0; --left) {
      if (op_ != ReduceOp::kBxor && random_.one_in(2)) dtype_ = any_dtype();
      const Shape shape = random_shape(random_, most_);
      Values result;
      for (int rank = 0; rank < size_; ++rank) {
        Tensor& tensor = add(rank, shape);
        arrays[rank].push_back(tensor.array());
        if (kind == Kind::kBroadcast && rank != root_) continue;
        accumulate(result, tensor.initial_values(), dtype_, op_);
      }
      for (int rank = 0; rank < size_; ++rank) {
        if (kind != Kind::kReduce || rank == root_) calls_[rank]->tensors.back().expect(result);
      }
    }
    for (int rank = 0; rank < size_; ++rank) {
      if (kind == Kind::kAllreduce) collective(rank).allreduce(arrays[rank], op_);
      if (kind == Kind::kBroadcast) collective(rank).broadcast(arrays[rank], root_);
      if (kind == Kind::kReduce) collective(rank).reduce(arrays[rank], root_, op_);
    }
  }

  void choose_shapes() {
    even_ = random_.one_in(2);
    for (int rank = 0; rank < size_; ++rank) {
      shapes_.push_back(even_ && rank > 0 ? shapes_[0] : random_shape(random_, most_));
    }
  }

  // Even pieces come as a list on some ranks, and as one tensor on others.
  std::vector<Tensor*> add_wide(int rank, Arrays& arrays) {
    std::vector<Tensor*> wide;
    if (even_ && size_ > 1 && random_.one_in(2)) {
      Shape stacked = shapes_[0];
      stacked.insert(stacked.begin(), size_);
      wide.push_back(&add(rank, stacked));
    } else {
      for (const Shape& shape : shapes_) wide.push_back(&add(rank, shape));
    }
    for (Tensor* tensor : wide) arrays.push_back(tensor->array());
    return wide;
  }

  void gathering(bool to_all) {
    choose_shapes();
    std::vector<Values> pieces;
    for (int rank = 0; rank < size_; ++rank) {
      pieces.push_back(add(rank, shapes_[rank]).initial_values());
    }
    for (int rank = 0; rank < size_; ++rank) {
      Arrays arrays;
      if (to_all || rank == root_) {
        const std::vector<Tensor*> wide = add_wide(rank, arrays);
        for (int peer = 0; peer < size_; ++peer) wide[peer % wide.size()]->expect(pieces[peer]);
      }
      const Array input = calls_[rank]->tensors.front().array();
      to_all ? collective(rank).allgather(arrays, input)
             : collective(rank).gather(arrays, input, root_);
    }
  }

  void scattering(bool reducing) {
    choose_shapes();
    std::vector<Values> results(size_);
    for (int rank = 0; rank < size_; ++rank) {
      const Array output = add(rank, shapes_[rank]).array();
      Arrays arrays;
      if (reducing || rank == root_) {
        const std::vector<Tensor*> wide = add_wide(rank, arrays);
        const Values first = wide[0]->initial_values();
        const size_t count = output.count();
        for (int peer = 0; peer < size_; ++peer) {
          const Values piece =
              wide.size() == 1 ? slice(first, peer * count, count) : wide[peer]->initial_values();
          accumulate(results[peer], piece, dtype_, op_);
        }
      }
      reducing ? collective(rank).reduce_scatter(output, arrays, op_)
               : collective(rank).scatter(output, arrays, root_);
    }
    for (int rank = 0; rank < size_; ++rank) calls_[rank]->tensors.front().expect(results[rank]);
  }

  void alltoall_lists() {
    std::vector<Arrays> inputs(size_), outputs(size_);
    for (int from = 0; from < size_; ++from) {
      for (int to = 0; to < size_; ++to) {
        const Shape shape = random_shape(random_, most_);
        Tensor& input = add(from, shape);
        Tensor& output = add(to, shape);
        output.expect(input.initial_values());
        inputs[from].push_back(input.array());
        outputs[to].push_back(output.array());
      }
    }
    for (int rank = 0; rank < size_; ++rank) collective(rank).alltoall(outputs[rank], inputs[rank]);
  }

  void alltoall_splits() {
    const int64_t width = random_.between(1, 3);
    const int even_rows = random_.one_in(2) ? random_.between(1, most_) : 0;
    std::vector<Shape> sent(size_), expected(size_);
    Shape rows_sent(size_), rows_expected(size_);
    for (int from = 0; from < size_; ++from) {
      for (int to = 0; to < size_; ++to) {
        const int rows = even_rows > 0 ? even_rows : random_.below(2) * random_.below(most_);
        sent[from].push_back(rows);
        expected[to].push_back(rows);
        rows_sent[from] += rows;
        rows_expected[to] += rows;
      }
    }
    for (int rank = 0; rank < size_; ++rank) add(rank, {rows_expected[rank], width});
    for (int from = 0; from < size_; ++from) {
      Tensor& input = add(from, {rows_sent[from], width});
      const Values values = input.initial_values();
      for (int64_t to = 0, offset = 0; to < size_; offset += sent[from][to++] * width) {
        calls_[to]->tensors.front().expect(slice(values, offset, sent[from][to] * width));
      }
      if (even_rows > 0 && random_.one_in(2)) sent[from] = expected[from] = {};
      collective(from).alltoall({calls_[from]->tensors.front().array()}, {input.array()},
                                Splits{expected[from], sent[from]});
    }
  }

  Random& random_;
  int size_;
  int most_;
  bool floats_;
  Calls calls_ = new_calls(size_);
  int root_ = random_.below(size_);
  ReduceOp op_ = random_.pick({ReduceOp::kSum, ReduceOp::kSum, ReduceOp::kMax, ReduceOp::kBxor});
  DType dtype_ = op_ == ReduceOp::kBxor ? kUint32 : any_dtype();
  bool even_ = false;
  std::vector<Shape> shapes_;
};

}  // namespace

Tensor& Call::add(Random& random, DType dtype, const Shape& shape) {
  return tensors.emplace_back(random, dtype, shape);
}

Collective& Caller::make(const Signature& signature, Arrays outputs, Arrays inputs,
                         const std::optional<Splits>& splits) {
  const auto collective = std::make_shared<Collective>(membership, signature);
  collective->add(std::move(outputs), std::move(inputs), splits);
  collective->timeout = kTimeout;
  made = collective;
  return *collective;
}

Tensor& Call::transfer(Random& random, Operation::Type type, Membership membership,
                       std::optional<int64_t> peer, int tag, DType dtype, const Shape& shape) {
  Tensor& tensor = add(random, dtype, shape);
  operation = std::make_shared<Transfer>(type, membership, tensor.array(), peer, tag);
  operation->timeout = kTimeout;
  return tensor;
}

void Call::retire(SharedFailure outcome) {
  CHECK(!std::exchange(retired, true), operation->describe());
  failure = std::move(outcome);
  wrote_nothing = true;
  for (Tensor& tensor : tensors) {
    CHECK(failure || tensor.as_expected(), operation->describe());
    wrote_nothing &= tensor.untouched();
    tensor.reuse();
  }
}

Calls new_calls(int count) {
  Calls calls(count);
  for (auto& call : calls) call = std::make_shared<Call>();
  return calls;
}

Calls random_collective(Random& random, int size, int most, std::optional<Kind> kind,
                        bool in_rank_order) {
  if (!kind) kind = static_cast<Kind>(random.below(kKindCount));
  return Builder(random, size, most, in_rank_order && Topology(size, {}).flat()).build(*kind);
}

Ranks random_hosts(Random& random, int size) {
  const int count = random.pick({1, 2, 3, random.between(1, size), 0});
  Ranks hosts(size);
  for (int rank = 0; rank < size; ++rank) hosts[rank] = count == 0 ? rank : random.below(count);
  return hosts;
}

Calls random_transfer(Random& random, int size, int from, int to, int tag, const Shape& shape,
                      bool from_any) {
  const Calls calls = new_calls(2);
  const DType dtype = random_dtype(random);
  const auto source = from_any ? std::nullopt : std::optional<int64_t>(from);
  const Tensor& sent =
      calls[0]->transfer(random, Operation::Type::kSend, {from, size}, to, tag, dtype, shape);
  calls[1]
      ->transfer(random, Operation::Type::kRecv, {to, size}, source, tag, dtype, shape)
      .expect(sent.initial_values());
  return calls;
}

void check_success(const SharedFailure& failure) { CHECK(!failure, failure->what()); }

void check_failure(const SharedFailure& failure, Cause cause, const Ranks& ranks,
                   const std::string& words) {
  CHECK(failure);
  const std::string message = failure->what();
  CHECK(failure->cause() == cause, message);
  CHECK(failure->ranks() == ranks, message);
  CHECK(message.find(words) != std::string::npos, message);
}

}  // namespace pgsdk::test
