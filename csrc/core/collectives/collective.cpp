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
  for (const char each : text) digest = (digest * 257) + static_cast<uint8_t>(each);
  return mix(digest, text.size());
}

uint64_t mix(uint64_t digest, std::span<const int64_t> shape) {
  for (const int64_t extent : shape) digest = mix(digest, extent);
  return mix(digest, shape.size());
}

// A whole array as one piece. Dimensions of one do not count, and all empty shapes are the same.
Piece whole(const Array& array) {
  uint64_t digest = 2;
  for (const int64_t extent : array.shape) {
    if (extent != 1 && array.bytes > 0) digest = mix(digest, extent);
  }
  return {Cursor(array), array.bytes > 0 ? digest : 3};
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

template <typename Value>
void Collective::hash(const Value& value) {
  fingerprint_.digest = mix(fingerprint_.digest, value);
}

Collective::Collective(Membership membership, const Signature& signature, const char* name)
    : Operation(Type::kCollective, membership),
      membership_(membership),
      signature_(signature),
      name_(name != nullptr ? name : name_of(signature.kind)) {
  if (signature.peer) membership.check("root", *signature.peer);
  if (name != nullptr) hash(std::string_view(name));
  hash((static_cast<uint64_t>(signature.kind) << 8U) + static_cast<uint64_t>(signature.op));
  hash(root());
}

void Collective::add(Arrays outputs, Arrays inputs, const std::optional<Splits>& splits) {
  using enum CallKind;
  const bool is_root = membership_.rank == root();
  if (kind() == kBarrier) return;
  if (kind() == kAllreduce) return add_in_place(std::move(outputs), true);
  if (kind() == kReduce) return add_in_place(std::move(outputs), is_root);
  if (kind() == kBroadcast) return add_in_place(std::move(outputs), !is_root);
  Part& part = add_part(std::move(outputs), std::move(inputs));
  if (kind() == kAllgather) return cut_allgather(part);
  if (kind() == kReduceScatter) return cut_reduce_scatter(part);
  if (kind() == kAlltoall) return cut_alltoall(part, splits);
  cut_gather_or_scatter(part);
}

Collective::Part& Collective::add_part(Arrays outputs, Arrays inputs) {
  Part& part = parts_.emplace_back();
  part.outputs = std::move(outputs);
  part.inputs = std::move(inputs);
  part.bytes = std::max(bytes_in(part.inputs), bytes_in(part.outputs));
  if (signature_.reduces()) part.reducer.emplace(part.outputs[0].dtype, signature_.op);
  return part;
}

// Adds a part for each dtype.
void Collective::add_in_place(Arrays arrays, bool written) {
  if (arrays.empty()) refuse("the list of tensors is empty.");
  if (written && overlaps(arrays)) refuse_overlap();
  writes_ = written;
  const DType* last = nullptr;
  for (const Array& array : arrays) {
    if (last == nullptr || *last != array.dtype) hash(array.dtype.name);
    hash(std::span<const int64_t>(array.shape));
    last = &array.dtype;
  }
  while (!arrays.empty()) {
    const auto alike = [dtype = arrays[0].dtype](const Array& a) { return a.dtype == dtype; };
    Arrays rest;
    if (!std::ranges::all_of(arrays, alike)) {
      const auto others = std::stable_partition(arrays.begin(), arrays.end(), alike);
      rest.assign(others, arrays.end());
      arrays.erase(others, arrays.end());
    }
    Part& part = add_part(std::exchange(arrays, std::move(rest)), {});
    part.result = Cursor(part.outputs);
  }
}

// Refuses outputs that overlap inputs. As the one exception, a rank's own piece may be exactly the
// memory that it would be copied or reduced to.
void Collective::check_overlap(Part& part) {
  const int rank = membership_.rank;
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

void Collective::describe_sparse(DType dtype, const std::string& shape) {
  sparse_dtype_ = dtype.name;
  sparse_shape_ = shape;
  hash(sparse_dtype_);
  hash(shape);
}

void Collective::compress(Compression compression) {
  const bool adds = signature_.op == ReduceOp::kSum || signature_.op == ReduceOp::kAvg;
  if (compression == Compression::kNone || kind() != CallKind::kAllreduce || !adds) return;
  for (Part& part : parts_) {
    if (part.outputs[0].dtype.element != Element::kFloat32) continue;
    part.wire = compression == Compression::kBf16 ? &kBf16Wire : &kInt8Wire;
    extras_ = ", compression=" + std::string(part.wire->name);
    hash(part.wire->name);
  }
}

// `wide` has a piece for each rank, and `narrow` must fit this rank's.
std::vector<Piece> Collective::cut_evenly(const Arrays& wide, const Array& narrow) const {
  check_one_dtype(wide, narrow);
  const Piece own = whole(narrow);
  if (wide.size() != 1) {
    std::vector<Piece> pieces = each_whole(wide, membership_.size);
    if (pieces[membership_.rank].digest != own.digest) {
      refuse("this rank's entry of the list is " + wide[membership_.rank].describe() +
             ", but its own tensor is " + narrow.describe() + ".");
    }
    return pieces;
  }
  if (wide[0].bytes != narrow.bytes * membership_.size) {
    refuse(wide[0].describe() + " must have " + std::to_string(membership_.size) +
           " times the elements of " + narrow.describe() + ": a share for each rank.");
  }
  std::vector<Piece> pieces(membership_.size);
  for (size_t rank = 0; rank < pieces.size(); ++rank) {
    pieces[rank] = {Cursor(wide.data(), rank * narrow.bytes, narrow.bytes), own.digest};
  }
  return pieces;
}

void Collective::cut_allgather(Part& part) {
  hash(part.inputs[0].dtype.name);
  part.expected = cut_evenly(part.outputs, part.inputs[0]);
  part.own = Cursor(part.inputs[0]);
  part.result = part.expected[membership_.rank].bytes;
  for (const Piece& piece : part.expected) hash(piece.digest);
  check_overlap(part);
}

void Collective::cut_reduce_scatter(Part& part) {
  hash(part.outputs[0].dtype.name);
  part.sent = cut_evenly(part.inputs, part.outputs[0]);
  part.own = part.sent[membership_.rank].bytes;
  part.result = Cursor(part.outputs[0]);
  for (const Piece& piece : part.sent) hash(piece.digest);
  check_overlap(part);
}

void Collective::check_fused_overlap() const {
  if (parts_.size() < 2) return;
  Arrays outputs;
  Arrays inputs;
  for (const Part& part : parts_) {
    outputs.insert(outputs.end(), part.outputs.begin(), part.outputs.end());
    for (const Array& input : part.inputs) {
      // Within one part, an overlap that has not been refused is an operation in place.
      if (!overlaps(part.outputs, {&input, 1})) inputs.push_back(input);
    }
  }
  if (overlaps(outputs, inputs)) refuse_overlap();
}

void Collective::restore_on_failure() {
  backup_ = std::make_unique<Backup>();
  for (const Part& part : parts_) backup_->add(part.outputs);
}

// The digest cannot cover pieces that only two ranks know of, so their hashes go into the balance.
void Collective::balance_pieces(Part& part) {
  part.sent.resize(membership_.size);
  part.expected.resize(membership_.size);
  for (int peer = 0; peer < membership_.size; ++peer) {
    fingerprint_.balance += mix(mix(part.sent[peer].digest, membership_.rank), peer);
    fingerprint_.balance -= mix(mix(part.expected[peer].digest, peer), membership_.rank);
  }
  part.own = part.sent[membership_.rank].bytes;
  part.result = part.expected[membership_.rank].bytes;
}

Collective::Pair Collective::pair_with(int peer) const {
  if (parts_.empty() || parts_[0].sent.empty() || parts_[0].expected.empty()) return {};
  return {parts_[0].sent[peer].digest, parts_[0].expected[peer].digest};
}

void Collective::cut_gather_or_scatter(Part& part) {
  const bool gathers = kind() == CallKind::kGather;
  const bool is_root = membership_.rank == root();
  const Arrays& wide = gathers ? part.outputs : part.inputs;
  const Array& narrow = (gathers ? part.inputs : part.outputs)[0];
  if (is_root && wide.empty()) refuse("the root must pass a list of tensors.");
  if (!is_root && !wide.empty()) {
    refuse("only the root passes a list of tensors; the other ranks pass None.");
  }
  hash(narrow.dtype.name);
  part.sent.resize(membership_.size);
  part.sent[root()] = whole(narrow);
  if (is_root) part.expected = cut_evenly(wide, narrow);
  if (!gathers) part.sent.swap(part.expected);
  balance_pieces(part);
  if (is_root) return check_overlap(part);
  if (overlaps(part.outputs)) refuse_overlap();
}

void Collective::cut_alltoall(Part& part, const std::optional<Splits>& splits) {
  if (!splits) {
    part.expected = each_whole(part.outputs, membership_.size);
    part.sent = each_whole(part.inputs, membership_.size);
  } else {
    for (const Array* array : {part.outputs.data(), part.inputs.data()}) {
      const std::span<const int64_t> shape = array->shape;
      hash(shape.subspan(shape.empty() ? 0 : 1));
    }
    if (!splits->output.empty() || !splits->input.empty()) {
      extras_ = ", output_splits=" + format_shape(splits->output) +
                ", input_splits=" + format_shape(splits->input);
    }
    part.expected = cut_rows(part.outputs[0], splits->output, membership_.size);
    part.sent = cut_rows(part.inputs[0], splits->input, membership_.size);
  }
  hash(part.inputs[0].dtype.name);
  check_one_dtype(part.inputs, part.inputs[0]);
  check_one_dtype(part.outputs, part.inputs[0]);
  if (part.expected[membership_.rank].digest != part.sent[membership_.rank].digest) {
    refuse("what this rank sends to itself does not fit what it expects from itself, in " +
           describe() + ".");
  }
  balance_pieces(part);
  check_overlap(part);
}

void Collective::list_own_accesses(Accesses& accesses) const {
  for (const Part& part : parts_) {
    add_accesses(part.outputs, writes_, accesses);
    add_accesses(part.inputs, false, accesses);
  }
  if (objects) add_accesses(objects->own_arrays(), false, accesses);
  add_accesses(reserved_.written, true, accesses);
  add_accesses(reserved_.read, false, accesses);
}

Summary Collective::summary() const {
  if (parts_.empty()) return {name_, nullptr, objects ? objects->bytes() : 0};
  size_t bytes = 0;
  for (const Part& part : parts_) bytes += part.bytes;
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
  if (root() >= 0) add("root=" + std::to_string(root()));
  if (signature_.reduces()) add("op=" + std::string(name_of(signature_.op)));
  return std::string(name_) + "(" + arguments + extras_ + ")";
}

Collective::Aspects Collective::aspects() const {
  Aspects aspects{name_, sparse_dtype_, std::string(name_of(signature_.op)),
                  std::to_string(root())};
  for (const Part& part : parts_) {
    if (part.wire != nullptr) aspects.op += part.wire->name;
    const Arrays& arrays = part.outputs.empty() ? part.inputs : part.outputs;
    if (!arrays.empty()) aspects.dtypes += arrays[0].dtype.name;
  }
  return aspects;
}

}  // namespace pgsdk
