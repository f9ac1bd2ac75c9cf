// Cursors and overlap checks, against brute force.
#include "core/memory/overlap.h"
#include "core/tests/tensor.h"

namespace pgsdk::test {
namespace {

constexpr DType kSixteenBytes{Element::kComplex128, 16, "complex128"};

// Any strides at all: the view may overlap itself.
Array random_view(Random& random, std::byte* memory, DType dtype) {
  Shape shape(random.below(4));
  for (int64_t& extent : shape) extent = random.one_in(20) ? 0 : random.between(1, 4);
  Shape strides(random.one_in(3) ? 0 : shape.size());
  for (int64_t& stride : strides) stride = random.below(14);
  return {memory, dtype, shape, strides};
}
constexpr size_t kMostSpan = 128 * 16;

// The address of each byte, in order.
std::vector<std::byte*> bytes_of(std::span<const Array> arrays) {
  std::vector<std::byte*> bytes;
  for (const Array& array : arrays) {
    for (const int64_t offset : offsets_of(array.shape.to_vector(), array.strides.to_vector())) {
      std::byte* element = array.data + (offset * array.dtype.size);
      for (size_t i = 0; i < array.dtype.size; ++i) bytes.push_back(element + i);
    }
  }
  return bytes;
}

TEST(overlap_is_exact, 4000) {
  std::vector<std::byte> memory(2 * kMostSpan);
  const int spread = random.pick({8, 100, 1000});
  const int unit = random.pick({1, 8});
  Arrays written, read;
  for (int left = random.between(1, 4); left > 0; --left) {
    std::byte* start = &memory[random.below(spread) / unit * unit];
    (random.one_in(3) ? read : written).push_back(random_view(random, start, random_dtype(random)));
  }
  const bool ignores = !read.empty() && random.one_in(3);
  std::vector<int> writes(memory.size());
  bool expected = false;
  for (std::byte* byte : bytes_of(written)) expected |= writes[byte - memory.data()]++ > 0;
  for (std::byte* byte : bytes_of(std::span(read).subspan(ignores ? 1 : 0))) {
    expected |= writes[byte - memory.data()] > 0;
  }
  CHECK(overlaps(written, read, ignores ? read.data() : nullptr) == expected);
}

TEST(a_cursor_reads_skips_and_writes_any_range_of_strided_arrays, 600) {
  const DType dtype = random.one_in(5) ? kSixteenBytes : random_dtype(random);
  std::vector<std::byte> memory(random.between(1, 3) * kMostSpan);
  for (std::byte& byte : memory) byte = static_cast<std::byte>(random.bits());
  Arrays arrays;
  for (size_t at = 0; at < memory.size(); at += kMostSpan) {
    arrays.push_back(random_view(random, &memory[at], dtype));
  }
  const std::vector<std::byte*> bytes = bytes_of(arrays);
  const auto some_of = [&](size_t most) -> size_t {
    return random.below((most / dtype.size) + 1) * dtype.size;
  };
  size_t at = some_of(bytes.size());
  const size_t end = at + some_of(bytes.size() - at);
  std::vector<std::byte> expected = memory;
  const auto model = [&](size_t i) -> std::byte& { return expected[bytes[i] - memory.data()]; };

  for (Cursor cursor(arrays.data(), at, end - at); at < end;) {
    CHECK(cursor.remaining() == end - at);
    const size_t length = some_of(end - at);
    std::vector<std::byte> scratch(length);
    if (random.one_in(5)) {
      cursor.skip(length);
    } else if (random.one_in(2)) {
      const Bytes read = cursor.read(length, scratch.data());
      CHECK(read.size() == length);
      for (size_t i = 0; i < length; ++i) CHECK(read[i] == model(at + i));
    } else {
      for (size_t i = 0; i < length; ++i) {
        model(at + i) = scratch[i] = static_cast<std::byte>(random.bits());
      }
      cursor.write(scratch);
    }
    at += length;
  }
  CHECK(memory == expected);
}

}  // namespace
}  // namespace pgsdk::test
