#include "core/collectives/collective.h"

#include <algorithm>
#include <numeric>

#include "core/common/text.h"
#include "core/memory/overlap.h"

namespace pgsdk {
namespace {

constexpr DType kBf16Wire{Element::kBfloat16, 2, "bf16"};
constexpr DType kInt8Wire{Element::kScaledInt8, 1, "int8"};
constexpr size_t kArraysDescribed = 8;

uint64_t mix(uint64_t digest, uint64_t value) {
  digest = (digest ^ value) * 0x9e3779b97f4a7c15ULL;
  digest = (digest ^ (digest >> 32U)) * 0xd6e8feb86659fd93ULL;
  return (digest ^ (digest >> 29U)) + 1;
}

uint64_t mix(uint64_t digest, std::string_view text) {
  for (const char message : text) digest = (digest * 257) + static_cast<uint8_t>(message);
  return mix(digest, text.size());
}

uint64_t mix(uint64_t digest, std::span<const int64_t> shape) {
  for (const int64_t extent : shape) digest = mix(digest, extent);
  return mix(digest, shape.size());
}

// Dimensions of one do not count, and all empty shapes are the same.
Piece whole(const Array& array) {
  uint64_t digest = 2;
  for (const int64_t extent : array.shape) {
    if (extent != 1 && array.bytes > 0) digest = mix(digest, extent);
  }
  return {Cursor(array), array.bytes > 0 ? digest : 3};
}

Arrays only(Array&& array) {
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

std::vector<Piece> cut_rows(const Array& array, std::span<const int64_t> splits, int size) {
  const int64_t rows = array.shape.empty() ? 1 : array.shape[0];
  // Dividing is slow, so it is done once.
  const int64_t even = splits.empty() ? rows / size : 0;
  size_t row_bytes = array.dtype.size;
  for (size_t d = 1; d < array.shape.size(); ++d) row_bytes *= array.shape[d];
  if (splits.empty() && even * size != rows) {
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
    const size_t length = row_bytes * (splits.empty() ? even : splits[rank]);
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

void Collective::begin(const char* name, Pattern pattern, const Array* sample, int64_t root) {
  name_ = name;
  pattern_ = pattern;
  root_ = root;
  greeting_.digest = mix(mix(greeting_.digest, name), root);
  if (sample != nullptr) greeting_.digest = mix(greeting_.digest, sample->dtype.name);
}

void Collective::set_op(ReduceOp op) {
  op_ = op;
  greeting_.digest = mix(greeting_.digest, static_cast<uint64_t>(op));
}

Collective::Part& Collective::add_part(Arrays outputs, Arrays inputs) {
  Part& part = parts_.emplace_back();
  part.outputs = std::move(outputs);
  part.inputs = std::move(inputs);
  if (op_) part.reducer.emplace(part.outputs[0].dtype, *op_);
  return part;
}

// Adds a part for each dtype.
void Collective::add_fused(Arrays arrays, bool written) {
  if (arrays.empty()) refuse("the list of tensors is empty.");
  if (written && overlaps(arrays)) refuse_overlap();
  writes_ = written;
  const DType* last = nullptr;
  for (const Array& array : arrays) {
    if (last == nullptr || *last != array.dtype) {
      greeting_.digest = mix(greeting_.digest, array.dtype.name);
    }
    greeting_.digest = mix(greeting_.digest, array.shape);
    last = &array.dtype;
  }
  while (!arrays.empty()) {
    const auto alike = [dtype = arrays[0].dtype](const Array& a) { return a.dtype == dtype; };
    Arrays rest;
    if (!std::ranges::all_of(arrays, alike)) {
      const auto others = std::ranges::stable_partition(arrays, alike);
      rest.assign(others.begin(), others.end());
      arrays.erase(others.begin(), others.end());
    }
    Part& part = add_part(std::exchange(arrays, std::move(rest)), {});
    part.result = Cursor(part.outputs);
  }
}

// A rank's own piece may be the very memory that it would be copied or reduced to.
void Collective::check_overlap(Part& part) {
  const int rank = place_.rank;
  const size_t length = part.own.remaining();
  const Array& input = part.inputs[part.inputs.size() > 1 ? rank : 0];
  const Array& output = part.outputs[part.outputs.size() > 1 ? rank : 0];
  // Between two single arrays, the pieces of other ranks could still be overwritten.
  const bool rest_apart = input.bytes == length || output.bytes == length;
  const bool in_place = rest_apart && part.own.walks_same_elements(part.result);
  if (overlaps(part.outputs, part.inputs, in_place ? &input : nullptr)) refuse_overlap();
  in_place_ |= in_place;
  if (in_place && !part.reducer) part.result = {};
}

void Collective::barrier() { announce("barrier"); }

void Collective::announce(const char* name, int64_t root) {
  begin(name, Pattern::kNothing, nullptr, root);
}

void Collective::announce_sparse(DType dtype, const std::string& shape, ReduceOp op) {
  announce("sparse allreduce");
  set_op(op);
  sparse_dtype_ = dtype.name;
  sparse_shape_ = shape;
  greeting_.digest = mix(mix(greeting_.digest, sparse_dtype_), shape);
}

void Collective::allreduce(Arrays arrays, ReduceOp op, Compression compression) {
  begin("allreduce", Pattern::kAllreduce, nullptr);
  set_op(op);
  add_fused(std::move(arrays), true);
  if (compression == Compression::kNone || (op != ReduceOp::kSum && op != ReduceOp::kAvg)) return;
  for (Part& part : parts_) {
    if (part.outputs[0].dtype.element != Element::kFloat32) continue;
    part.wire = compression == Compression::kBf16 ? &kBf16Wire : &kInt8Wire;
    extras_ = ", compression=" + std::string(part.wire->name);
    greeting_.digest = mix(greeting_.digest, part.wire->name);
  }
}

void Collective::broadcast(Arrays arrays, int64_t root) {
  place_.check("root", root);
  begin("broadcast", Pattern::kBroadcast, nullptr, root);
  add_fused(std::move(arrays), place_.rank != root);
}

void Collective::reduce(Arrays arrays, int64_t root, ReduceOp op) {
  place_.check("root", root);
  begin("reduce", Pattern::kReduce, nullptr, root);
  set_op(op);
  add_fused(std::move(arrays), place_.rank == root);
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
  begin("allgather", Pattern::kAllgather, &input);
  Part& part = add_part(std::move(wide), only(std::move(input)));
  part.expected = cut_evenly(part.outputs, part.inputs[0]);
  part.own = Cursor(part.inputs[0]);
  part.result = part.expected[place_.rank].bytes;
  for (const Piece& piece : part.expected) greeting_.digest = mix(greeting_.digest, piece.digest);
  check_overlap(part);
}

void Collective::reduce_scatter(Array output, Arrays wide, ReduceOp op) {
  begin("reduce_scatter", Pattern::kReduceScatter, &output);
  set_op(op);
  Part& part = add_part(only(std::move(output)), std::move(wide));
  part.sent = cut_evenly(part.inputs, part.outputs[0]);
  part.own = part.sent[place_.rank].bytes;
  part.result = Cursor(part.outputs[0]);
  for (const Piece& piece : part.sent) greeting_.digest = mix(greeting_.digest, piece.digest);
  check_overlap(part);
}

void Collective::check_fused_overlap() const {
  if (parts_.size() < 2) return;
  Arrays outputs;
  Arrays inputs;
  for (const Part& part : parts_) {
    outputs.insert(outputs.end(), part.outputs.begin(), part.outputs.end());
    for (const Array& input : part.inputs) {
      // Within one part, an overlap that was let through is an operation in place.
      if (!overlaps(part.outputs, {&input, 1})) inputs.push_back(input);
    }
  }
  if (overlaps(outputs, inputs)) refuse_overlap();
}

void Collective::restore_on_failure() {
  backup_ = std::make_unique<Backup>();
  for (const Part& part : parts_) backup_->add(part.outputs);
}

// No digest can cover pieces that only two ranks know of, so they go into the balance.
void Collective::weigh_pieces(Part& part) {
  part.sent.resize(place_.size);
  part.expected.resize(place_.size);
  for (int peer = 0; peer < place_.size; ++peer) {
    greeting_.balance += mix(mix(part.sent[peer].digest, place_.rank), peer);
    greeting_.balance -= mix(mix(part.expected[peer].digest, peer), place_.rank);
  }
  part.own = part.sent[place_.rank].bytes;
  part.result = part.expected[place_.rank].bytes;
}

Collective::Pair Collective::pair_with(int peer) const {
  if (parts_.empty() || parts_[0].sent.empty() || parts_[0].expected.empty()) return {};
  return {parts_[0].sent[peer].digest, parts_[0].expected[peer].digest};
}

std::vector<Piece> Collective::only_for_root(const Array& array) const {
  std::vector<Piece> pieces(place_.size);
  pieces[root_] = whole(array);
  return pieces;
}

void Collective::check_root_only(const Arrays& wide) const {
  if (place_.rank == root_ && wide.empty()) refuse("the root must pass a list of tensors.");
  if (place_.rank != root_ && !wide.empty()) {
    refuse("only the root passes a list of tensors; the other ranks pass None.");
  }
}

void Collective::gather(Arrays wide, Array input, int64_t root) {
  place_.check("root", root);
  begin("gather", Pattern::kPieces, &input, root);
  check_root_only(wide);
  Part& part = add_part(std::move(wide), only(std::move(input)));
  part.sent = only_for_root(part.inputs[0]);
  if (place_.rank == root) part.expected = cut_evenly(part.outputs, part.inputs[0]);
  weigh_pieces(part);
  if (place_.rank == root) check_overlap(part);
}

void Collective::scatter(Array output, Arrays wide, int64_t root) {
  place_.check("root", root);
  begin("scatter", Pattern::kPieces, &output, root);
  check_root_only(wide);
  Part& part = add_part(only(std::move(output)), std::move(wide));
  part.expected = only_for_root(part.outputs[0]);
  if (place_.rank == root) part.sent = cut_evenly(part.inputs, part.outputs[0]);
  weigh_pieces(part);
  if (place_.rank == root) return check_overlap(part);
  if (overlaps(part.outputs)) refuse_overlap();
}

void Collective::trade(Part& part) {
  begin("alltoall", Pattern::kPieces, part.inputs.data());
  check_one_dtype(part.inputs, part.inputs[0]);
  check_one_dtype(part.outputs, part.inputs[0]);
  if (part.expected[place_.rank].digest != part.sent[place_.rank].digest) {
    refuse("what this rank sends to itself does not fit what it expects from itself, in " +
           describe() + ".");
  }
  weigh_pieces(part);
  check_overlap(part);
}

void Collective::alltoall(Arrays outputs, Arrays inputs) {
  Part& part = add_part(std::move(outputs), std::move(inputs));
  part.expected = each_whole(part.outputs, place_.size);
  part.sent = each_whole(part.inputs, place_.size);
  trade(part);
}

void Collective::alltoall(Array output, Array input, std::span<const int64_t> output_splits,
                          std::span<const int64_t> input_splits) {
  for (const Array* array : {&output, &input}) {
    const std::span<const int64_t> shape = array->shape;
    greeting_.digest = mix(greeting_.digest, shape.subspan(shape.empty() ? 0 : 1));
  }
  if (!output_splits.empty() || !input_splits.empty()) {
    extras_ = ", output_splits=" + format_shape(output_splits) +
              ", input_splits=" + format_shape(input_splits);
  }
  Part& part = add_part(only(std::move(output)), only(std::move(input)));
  part.expected = cut_rows(part.outputs[0], output_splits, place_.size);
  part.sent = cut_rows(part.inputs[0], input_splits, place_.size);
  trade(part);
}

void Collective::list_own_accesses(Accesses& accesses) const {
  for (const Part& part : parts_) {
    add_accesses(part.outputs, writes_, accesses);
    add_accesses(part.inputs, false, accesses);
  }
  if (delivery) add_accesses(delivery->own_arrays(), false, accesses);
}

Summary Collective::summary() const {
  if (parts_.empty()) return {name_, nullptr, delivery ? delivery->bytes() : 0};
  size_t bytes = 0;
  for (const Part& part : parts_) bytes += std::max(bytes_in(part.inputs), bytes_in(part.outputs));
  const Part& first = parts_[0];
  return {name_, (first.inputs.empty() ? first.outputs : first.inputs).data(), bytes};
}

std::string Collective::describe() const {
  std::string arguments = sparse_dtype_ + sparse_shape_;
  const auto add = [&](const std::string& text) {
    arguments += (arguments.empty() ? "" : ", ") + text;
  };
  for (size_t i = 0; i < std::min(parts_.size(), kArraysDescribed); ++i) {
    if (!parts_[i].outputs.empty()) add(describe_all(parts_[i].outputs));
    if (!parts_[i].inputs.empty()) add(describe_all(parts_[i].inputs));
  }
  if (root_ >= 0) add("root=" + std::to_string(root_));
  if (op_) add("op=" + std::string(name_of(*op_)));
  return std::string(name_) + "(" + arguments + extras_ + ")";
}

Collective::Aspects Collective::aspects() const {
  Aspects aspects{name_, sparse_dtype_, op_ ? std::string(name_of(*op_)) : "",
                  std::to_string(root_)};
  for (const Part& part : parts_) {
    if (part.wire != nullptr) aspects.op += part.wire->name;
    const Arrays& arrays = part.outputs.empty() ? part.inputs : part.outputs;
    if (!arrays.empty()) aspects.dtypes += arrays[0].dtype.name;
  }
  return aspects;
}

}  // namespace pgsdk
