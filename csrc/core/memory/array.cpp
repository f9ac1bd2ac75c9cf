#include "core/memory/array.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "core/common/failure.h"
#include "core/common/limits.h"
#include "core/common/text.h"
#include "core/memory/copy.h"

namespace pgsdk {
namespace {

template <bool kWrite>
void move_bytes(std::byte* tensor, std::byte* packed, size_t length) {
  kWrite ? std::memcpy(tensor, packed, length) : std::memcpy(packed, tensor, length);
}

template <bool kWrite, size_t kSize>
void move_spaced(std::byte* tensor, size_t step, std::byte* packed, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    move_bytes<kWrite>(tensor + (i * step), packed + (i * kSize), kSize);
  }
}

template <bool kWrite>
void move_row(std::byte* tensor, size_t stride, std::byte* packed, size_t count, size_t size) {
  const size_t step = stride * size;
  if (stride == 1) return move_bytes<kWrite>(tensor, packed, count * size);
  switch (size) {
    case 1:
      return move_spaced<kWrite, 1>(tensor, step, packed, count);
    case 2:
      return move_spaced<kWrite, 2>(tensor, step, packed, count);
    case 4:
      return move_spaced<kWrite, 4>(tensor, step, packed, count);
    case 8:
      return move_spaced<kWrite, 8>(tensor, step, packed, count);
    default:
      return move_spaced<kWrite, 16>(tensor, step, packed, count);
  }
}

template <bool kWrite>
void move_strided(const Array& array, size_t position, std::byte* packed, size_t length) {
  const size_t size = array.dtype.size;
  const size_t last = array.shape.size() - 1;
  std::array<int64_t, kMaxDimensions> index;  // NOLINT(*-member-init): filled just below
  int64_t offset = 0;
  auto rest = static_cast<int64_t>(position / size);
  for (size_t d = last + 1; d-- > 0;) {
    index[d] = rest % array.shape[d];
    rest /= array.shape[d];
    offset += index[d] * array.strides[d];
  }
  for (auto left = static_cast<int64_t>(length / size); left > 0;) {
    const int64_t count = std::min(left, array.shape[last] - index[last]);
    move_row<kWrite>(array.data + (offset * size), array.strides[last], packed, count, size);
    packed += count * size;
    left -= count;
    index[last] += count;
    offset += count * array.strides[last];
    for (size_t d = last; d > 0 && index[d] == array.shape[d]; --d) {
      offset += array.strides[d - 1] - (index[d] * array.strides[d]);
      index[d] = 0;
      ++index[d - 1];
    }
  }
}

// Some elements of an array, in a canonical form that is equal for all views of them.
struct Box {
  const std::byte* first;
  // Extent and stride, the innermost first.
  std::vector<std::pair<int64_t, int64_t>> dimensions{};
  bool operator==(const Box&) const = default;
};

// The box of `count` elements from `index` on, if a strided view could hold just those.
std::optional<Box> box_in(const Array& array, int64_t index, int64_t count) {
  std::vector<std::pair<int64_t, int64_t>> merged;
  if (array.contiguous()) merged.emplace_back(array.count(), 1);
  for (size_t d = array.strides.size(); d-- > 0;) {
    if (array.shape[d] == 1) continue;
    if (!merged.empty() && merged.back().first * merged.back().second == array.strides[d]) {
      merged.back().first *= array.shape[d];
    } else {
      merged.emplace_back(array.shape[d], array.strides[d]);
    }
  }
  Box box{array.data};
  for (const auto& [extent, stride] : merged) {
    const int64_t taken = std::min(count, extent);
    if (count % taken != 0 || (index % extent) + taken > extent) return std::nullopt;
    box.first += (index % extent) * stride * array.dtype.size;
    if (taken > 1) box.dimensions.emplace_back(taken, stride);
    index /= extent;
    count /= taken;
  }
  return count == 1 ? std::optional(box) : std::nullopt;
}

}  // namespace

Array::Array(void* data, DType dtype, std::span<const int64_t> shape,
             std::span<const int64_t> strides)
    : data(static_cast<std::byte*>(data)),
      dtype(dtype),
      bytes(dtype.size),
      shape(shape),
      strides(strides) {
  if (shape.size() > kMaxDimensions) {
    refuse("a tensor has " + std::to_string(shape.size()) + " dimensions; the limit is " +
           std::to_string(kMaxDimensions) + ".");
  }
  for (const int64_t extent : shape) bytes *= static_cast<size_t>(extent);
}

std::string Array::describe() const { return std::string(dtype.name) + format_shape(shape); }

std::vector<int64_t> squeezed(std::span<const int64_t> shape) {
  std::vector<int64_t> kept;
  for (const int64_t extent : shape) {
    if (extent == 0) return {0};
    if (extent != 1) kept.push_back(extent);
  }
  return kept;
}

Cursor::Cursor(const Array* arrays, size_t offset, size_t length)
    : array_(arrays), remaining_(offset + length) {
  skip(offset);
}

bool Cursor::walks_same_elements(const Cursor& other) const {
  if (remaining_ == 0 || remaining_ != other.remaining_) return false;
  if (array_->contiguous() && other.array_->contiguous()) {
    return direct(remaining_) != nullptr && direct(remaining_) == other.direct(remaining_);
  }
  const auto box_of = [](const Cursor& cursor) {
    const size_t size = cursor.array_->dtype.size;
    return box_in(*cursor.array_, static_cast<int64_t>(cursor.position_ / size),
                  static_cast<int64_t>(cursor.remaining_ / size));
  };
  const std::optional<Box> own = box_of(*this);
  return own && own == box_of(other);
}

Cursor Cursor::slice(size_t offset, size_t length) const {
  if (offset >= remaining_) return {};
  return {array_, position_ + offset, std::min(length, remaining_ - offset)};
}

void Cursor::skip(size_t length) {
  position_ += length;
  remaining_ -= length;
  while (remaining_ > 0 && position_ >= array_->bytes) {
    position_ -= array_->bytes;
    ++array_;
  }
}

// It works on a copy, which can stay in registers while bytes are written.
template <bool kWrite>
[[gnu::flatten]] void Cursor::copy(std::byte* packed, size_t length) {
  Cursor at = *this;
  while (length > 0) {
    const Array& array = *at.array_;
    const size_t part = std::min(length, array.bytes - at.position_);
    const size_t position = at.position_;
    at.skip(part);
    if (array.contiguous()) {
      std::byte* tensor = array.data + position;
      kWrite ? copy_chunk(tensor, packed, part) : copy_chunk(packed, tensor, part);
    } else {
      move_strided<kWrite>(array, position, packed, part);
    }
    packed += part;
    length -= part;
  }
  *this = at;
}

Bytes Cursor::read(size_t length, std::byte* scratch) {
  if (const std::byte* address = direct(length)) {
    skip(length);
    return {address, length};
  }
  copy<false>(scratch, length);
  return {scratch, length};
}

void Cursor::write(Bytes bytes) { copy<true>(const_cast<std::byte*>(bytes.data()), bytes.size()); }

}  // namespace pgsdk
