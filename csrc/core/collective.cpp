#include "core/collective.h"

#include <algorithm>
#include <numeric>

#include "core/overlap.h"
#include "core/text.h"

namespace pgsdk {
namespace {

// Up to this many bytes sent a rank, allreduce takes one trip, with every rank reducing it all.
// Past it, each rank reduces a slice and shares it. Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kOneTripBytes = 32 * kKiB;
constexpr size_t kArraysDescribed = 8;

uint64_t mix(uint64_t digest, uint64_t value) {
  digest = (digest ^ value) * 0x9e3779b97f4a7c15ULL;
  digest = (digest ^ (digest >> 32U)) * 0xd6e8feb86659fd93ULL;
  return (digest ^ (digest >> 29U)) + 1;
}

uint64_t mix(uint64_t digest, std::string_view text) {
  for (const char letter : text) digest = (digest * 257) + static_cast<uint8_t>(letter);
  return mix(digest, text.size());
}

uint64_t mix(uint64_t digest, std::span<const int64_t> shape) {
  for (const int64_t extent : shape) digest = mix(digest, extent);
  return mix(digest, shape.size());
}

Piece whole(const Array& array) { return {Cursor(array), mix(0, squeezed(array.shape))}; }

Arrays only(Array array) {
  Arrays arrays;
  arrays.push_back(std::move(array));
  return arrays;
}

std::string describe_all(const Arrays& arrays) {
  if (arrays.size() == 1) return arrays[0].describe();
  std::string text = "[";
  for (size_t i = 0; i < std::min(arrays.size(), kArraysDescribed); ++i) {
    text += (i > 0 ? ", " : "") + arrays[i].describe();
  }
  if (arrays.size() > kArraysDescribed)
    text += ", ... " + std::to_string(arrays.size()) + " in all";
  return text + "]";
}

void check_one_dtype(const Arrays& arrays, const Array& sample) {
  for (const Array& array : arrays) {
    if (array.dtype == sample.dtype) continue;
    refuse("inputs and outputs must have one dtype, but got " + array.describe() + " and " +
           sample.describe() + ".");
  }
}

[[noreturn]] void refuse_overlap() {
  refuse(
      "an output overlaps itself, another output or an input, so the result would be undefined. "
      "Pass a copy.");
}

// A rank's own piece may be the very memory that it would be copied or reduced to.
void check_overlap(Plan& plan, int rank) {
  const size_t length = plan.own.remaining();
  const Array& input = plan.inputs[plan.inputs.size() > 1 ? rank : 0];
  const Array& output = plan.outputs[plan.outputs.size() > 1 ? rank : 0];
  const bool same_view =
      input.data == output.data && input.shape == output.shape && input.strides == output.strides;
  const std::byte* own = plan.own.direct(length);
  const bool same_bytes = own != nullptr && own == plan.result.direct(length);
  // Between two single arrays, the pieces of other ranks could still be overwritten.
  const bool rest_apart = input.bytes == length || output.bytes == length;
  const bool in_place = (same_view || same_bytes) && rest_apart;
  if (overlaps(plan.outputs, plan.inputs, in_place ? &input : nullptr)) refuse_overlap();
  if (in_place && !plan.reducer) plan.result = {};
}

std::vector<Piece> cut_rows(const Array& array, std::span<const int64_t> splits, int size) {
  const int64_t rows = array.shape.empty() ? 1 : array.shape[0];
  if (splits.empty() && rows % size != 0) {
    refuse("the first dimension of " + array.describe() + " does not divide among " +
           std::to_string(size) + " ranks. Pass splits.");
  }
  if (!splits.empty()) {
    check_one_for_each_rank("a list of splits", splits.size(), size);
    if (std::ranges::any_of(splits, [&](int64_t split) { return split < 0 || split > rows; }) ||
        std::reduce(splits.begin(), splits.end()) != rows) {
      refuse("the splits " + format_shape(splits) + " do not divide up the first dimension of " +
             array.describe() + ".");
    }
  }
  std::vector<Piece> pieces;
  pieces.reserve(size);
  size_t offset = 0;
  for (int rank = 0; rank < size; ++rank) {
    const int64_t split = splits.empty() ? rows / size : splits[rank];
    const size_t length = split == 0 ? 0 : array.bytes / rows * split;
    pieces.push_back({Cursor(&array, offset, length), mix(1, length)});
    offset += length;
  }
  return pieces;
}

std::vector<Piece> each_whole(const Arrays& arrays, int size) {
  check_one_for_each_rank("a list of tensors", arrays.size(), size);
  std::vector<Piece> pieces(arrays.size());
  std::ranges::transform(arrays, pieces.begin(), whole);
  return pieces;
}

}  // namespace

void Collective::begin(const char* name, const Array* sample, int64_t root) {
  name_ = name;
  root_ = root;
  greeting_.digest = mix(mix(greeting_.digest, name), root);
  if (sample != nullptr) greeting_.digest = mix(greeting_.digest, sample->dtype.name);
}

void Collective::begin_reducing(const char* name, const Array* sample, ReduceOp op, int64_t root) {
  begin(name, sample, root);
  op_ = op;
  greeting_.digest = mix(greeting_.digest, static_cast<uint64_t>(op));
}

Plan& Collective::add_plan(Arrays outputs, Arrays inputs) {
  Plan& plan = plans_.emplace_back();
  plan.outputs = std::move(outputs);
  plan.inputs = std::move(inputs);
  plan.routes.resize(place_.size);
  return plan;
}

// Adds a plan for each dtype. `fill` gets the plan and the number of bytes in its outputs.
template <typename Fill>
void Collective::add_fused(Arrays arrays, bool written, const Fill& fill) {
  if (arrays.empty()) refuse("the list of tensors is empty.");
  if (written && overlaps(arrays)) refuse_overlap();
  for (const Array& array : arrays) {
    greeting_.digest = mix(mix(greeting_.digest, array.dtype.name), array.shape);
  }
  while (!arrays.empty()) {
    const auto alike = [dtype = arrays[0].dtype](const Array& a) { return a.dtype == dtype; };
    Arrays rest;
    if (!std::ranges::all_of(arrays, alike)) {
      const auto others = std::ranges::stable_partition(arrays, alike);
      rest.assign(others.begin(), others.end());
      arrays.erase(others.begin(), others.end());
    }
    Plan& plan = add_plan(std::exchange(arrays, std::move(rest)), {});
    size_t bytes = 0;
    for (const Array& array : plan.outputs) bytes += array.bytes;
    fill(plan, bytes);
  }
}

void Collective::barrier() {
  begin("barrier", nullptr);
  add_plan({}, {});
}

void Collective::allreduce(Arrays arrays, ReduceOp op) {
  begin_reducing("allreduce", nullptr, op);
  add_fused(std::move(arrays), true, [&](Plan& plan, size_t bytes) {
    plan.reducer.emplace(plan.outputs[0].dtype, op);
    if (bytes * (place_.size - 1) <= kOneTripBytes) {
      plan.own = plan.result = Cursor(plan.outputs.data(), 0, bytes);
      for (Route& route : plan.routes) route.terms = plan.own;
      plan.result_overwrites_terms = true;
      return;
    }
    const size_t slice_bytes = round_up((bytes + place_.size - 1) / place_.size, kCacheLine);
    const auto slice = [&](int rank) {
      const size_t offset = std::min(bytes, rank * slice_bytes);
      return Cursor(plan.outputs.data(), offset, std::min(slice_bytes, bytes - offset));
    };
    plan.own = plan.result = slice(place_.rank);
    for (int peer = 0; peer < place_.size; ++peer) {
      plan.routes[peer].terms = plan.routes[peer].landing = slice(peer);
      plan.routes[peer].data = plan.result;
    }
  });
}

void Collective::broadcast(Arrays arrays, int64_t root) {
  place_.check("root", root);
  begin("broadcast", nullptr, root);
  add_fused(std::move(arrays), place_.rank != root, [&](Plan& plan, size_t bytes) {
    const Cursor all(plan.outputs.data(), 0, bytes);
    if (place_.rank != root) {
      plan.routes[root].landing = all;
      return;
    }
    for (Route& route : plan.routes) route.data = all;
  });
}

void Collective::reduce(Arrays arrays, int64_t root, ReduceOp op) {
  place_.check("root", root);
  begin_reducing("reduce", nullptr, op, root);
  add_fused(std::move(arrays), place_.rank == root, [&](Plan& plan, size_t bytes) {
    plan.reducer.emplace(plan.outputs[0].dtype, op);
    const Cursor all(plan.outputs.data(), 0, bytes);
    if (place_.rank == root) {
      plan.own = plan.result = all;
    } else {
      plan.routes[root].terms = all;
    }
  });
}

std::vector<Piece> Collective::cut_evenly(const Arrays& wide, const Array& narrow) const {
  check_one_dtype(wide, narrow);
  const Piece own = whole(narrow);
  if (wide.size() != 1) {
    std::vector<Piece> pieces = each_whole(wide, place_.size);
    if (pieces[place_.rank].digest != own.digest) {
      refuse("this rank's entry of the list is " + wide[place_.rank].describe() +
             ", but its own tensor is " + narrow.describe() + ".");
    }
    return pieces;
  }
  if (wide[0].bytes != narrow.bytes * place_.size) {
    refuse(wide[0].describe() + " must have " + std::to_string(place_.size) +
           " times the elements of " + narrow.describe() + ": a share for each rank.");
  }
  std::vector<Piece> pieces(place_.size);
  for (size_t rank = 0; rank < pieces.size(); ++rank) {
    pieces[rank] = {Cursor(wide.data(), rank * narrow.bytes, narrow.bytes), own.digest};
  }
  return pieces;
}

void Collective::allgather(Arrays wide, Array input) {
  begin("allgather", &input);
  Plan& plan = add_plan(std::move(wide), only(std::move(input)));
  const std::vector<Piece> pieces = cut_evenly(plan.outputs, plan.inputs[0]);
  plan.own = Cursor(plan.inputs[0]);
  plan.result = pieces[place_.rank].bytes;
  for (int peer = 0; peer < place_.size; ++peer) {
    greeting_.digest = mix(greeting_.digest, pieces[peer].digest);
    plan.routes[peer].data = plan.own;
    plan.routes[peer].landing = pieces[peer].bytes;
  }
  check_overlap(plan, place_.rank);
}

void Collective::reduce_scatter(Array output, Arrays wide, ReduceOp op) {
  begin_reducing("reduce_scatter", &output, op);
  Plan& plan = add_plan(only(std::move(output)), std::move(wide));
  const std::vector<Piece> pieces = cut_evenly(plan.inputs, plan.outputs[0]);
  plan.reducer.emplace(plan.outputs[0].dtype, op);
  plan.own = pieces[place_.rank].bytes;
  plan.result = Cursor(plan.outputs[0]);
  for (int peer = 0; peer < place_.size; ++peer) {
    greeting_.digest = mix(greeting_.digest, pieces[peer].digest);
    plan.routes[peer].terms = pieces[peer].bytes;
  }
  check_overlap(plan, place_.rank);
}

void Collective::check_fused_overlap() const {
  if (plans_.size() < 2) return;
  Arrays outputs;
  Arrays inputs;
  for (const Plan& plan : plans_) {
    outputs.insert(outputs.end(), plan.outputs.begin(), plan.outputs.end());
    for (const Array& input : plan.inputs) {
      // Within one plan, an overlap that was let through is an operation in place.
      if (!overlaps(plan.outputs, {&input, 1})) inputs.push_back(input);
    }
  }
  if (overlaps(outputs, inputs)) refuse_overlap();
}

void Collective::send_piece(Plan& plan, int peer, const Piece& piece) {
  pairs_.resize(place_.size);
  pairs_[peer].sent = piece.digest;
  greeting_.balance += mix(mix(piece.digest, place_.rank), peer);
  (peer == place_.rank ? plan.own : plan.routes[peer].data) = piece.bytes;
}

void Collective::expect_piece(Plan& plan, int peer, const Piece& piece) {
  pairs_.resize(place_.size);
  pairs_[peer].expected = piece.digest;
  greeting_.balance -= mix(mix(piece.digest, peer), place_.rank);
  (peer == place_.rank ? plan.result : plan.routes[peer].landing) = piece.bytes;
}

void Collective::check_root_only(const Arrays& wide) const {
  if (place_.rank == root_ && wide.empty()) refuse("the root must pass a list of tensors.");
  if (place_.rank != root_ && !wide.empty()) {
    refuse("only the root passes a list of tensors; the other ranks pass None.");
  }
}

void Collective::gather(Arrays wide, Array input, int64_t root) {
  place_.check("root", root);
  begin("gather", &input, root);
  check_root_only(wide);
  Plan& plan = add_plan(std::move(wide), only(std::move(input)));
  send_piece(plan, static_cast<int>(root), whole(plan.inputs[0]));
  if (place_.rank != root) return;
  const std::vector<Piece> pieces = cut_evenly(plan.outputs, plan.inputs[0]);
  for (int peer = 0; peer < place_.size; ++peer) expect_piece(plan, peer, pieces[peer]);
  check_overlap(plan, place_.rank);
}

void Collective::scatter(Array output, Arrays wide, int64_t root) {
  place_.check("root", root);
  begin("scatter", &output, root);
  check_root_only(wide);
  Plan& plan = add_plan(only(std::move(output)), std::move(wide));
  expect_piece(plan, static_cast<int>(root), whole(plan.outputs[0]));
  if (place_.rank != root) {
    if (overlaps(plan.outputs)) refuse_overlap();
    return;
  }
  const std::vector<Piece> pieces = cut_evenly(plan.inputs, plan.outputs[0]);
  for (int peer = 0; peer < place_.size; ++peer) send_piece(plan, peer, pieces[peer]);
  check_overlap(plan, place_.rank);
}

void Collective::trade(Plan& plan, const std::vector<Piece>& expected,
                       const std::vector<Piece>& sent) {
  begin("alltoall", plan.inputs.data());
  check_one_dtype(plan.inputs, plan.inputs[0]);
  check_one_dtype(plan.outputs, plan.inputs[0]);
  if (expected[place_.rank].digest != sent[place_.rank].digest) {
    refuse("what this rank sends to itself does not fit what it expects from itself, in " +
           describe() + ".");
  }
  for (int peer = 0; peer < place_.size; ++peer) {
    send_piece(plan, peer, sent[peer]);
    expect_piece(plan, peer, expected[peer]);
  }
  check_overlap(plan, place_.rank);
}

void Collective::alltoall(Arrays outputs, Arrays inputs) {
  Plan& plan = add_plan(std::move(outputs), std::move(inputs));
  trade(plan, each_whole(plan.outputs, place_.size), each_whole(plan.inputs, place_.size));
}

void Collective::alltoall(Array output, Array input, std::span<const int64_t> output_splits,
                          std::span<const int64_t> input_splits) {
  for (const Array* array : {&output, &input}) {
    const std::span<const int64_t> shape = array->shape;
    greeting_.digest = mix(greeting_.digest, shape.subspan(shape.empty() ? 0 : 1));
  }
  if (!output_splits.empty() || !input_splits.empty()) {
    splits_ = ", output_splits=" + format_shape(output_splits) +
              ", input_splits=" + format_shape(input_splits);
  }
  Plan& plan = add_plan(only(std::move(output)), only(std::move(input)));
  trade(plan, cut_rows(plan.outputs[0], output_splits, place_.size),
        cut_rows(plan.inputs[0], input_splits, place_.size));
}

std::string Collective::describe() const {
  std::string arguments;
  const auto add = [&](const std::string& text) {
    arguments += (arguments.empty() ? "" : ", ") + text;
  };
  for (size_t i = 0; i < std::min(plans_.size(), kArraysDescribed); ++i) {
    if (!plans_[i].outputs.empty()) add(describe_all(plans_[i].outputs));
    if (!plans_[i].inputs.empty()) add(describe_all(plans_[i].inputs));
  }
  if (root_ >= 0) add("root=" + std::to_string(root_));
  if (op_) add("op=" + std::string(name_of(*op_)));
  return std::string(name_) + "(" + arguments + splits_ + ")";
}

Collective::Aspects Collective::aspects() const {
  Aspects aspects{name_, "", op_ ? std::string(name_of(*op_)) : "", std::to_string(root_)};
  for (const Plan& plan : plans_) {
    const Arrays& arrays = plan.outputs.empty() ? plan.inputs : plan.outputs;
    if (!arrays.empty()) aspects.dtypes += arrays[0].dtype.name;
  }
  return aspects;
}

}  // namespace pgsdk
