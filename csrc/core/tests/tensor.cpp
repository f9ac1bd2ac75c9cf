#include "core/tests/tensor.h"

#include <cstring>
#include <numeric>

namespace pgsdk::test {
namespace {

constexpr size_t kMargin = 24;

}  // namespace

DType random_dtype(Random& random) { return random.pick({kUint8, kUint16, kFloat32, kUint64}); }

Shape random_shape(Random& random, int most) {
  if (random.one_in(12)) return random.pick<Shape>({{}, {0}, {3, 0}});
  Shape shape;
  for (int more = random.below(3); more > 0; --more) {
    shape.push_back(random.between(1, std::min(most, 5)));
    most /= shape.back();
  }
  shape.push_back(random.between(1, most));
  random.shuffle(shape);
  return shape;
}

std::vector<int64_t> offsets_of(const Shape& shape, const Shape& strides) {
  std::vector<int64_t> offsets(std::reduce(shape.begin(), shape.end(), 1L, std::multiplies()));
  for (int64_t i = 0; i < std::ssize(offsets); ++i) {
    offsets[i] = strides.empty() ? i : 0;
    for (int64_t d = strides.size(), rest = i; d-- > 0; rest /= shape[d]) {
      offsets[i] += rest % shape[d] * strides[d];
    }
  }
  return offsets;
}

Tensor::Tensor(Random& random, DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {
  int64_t span = std::reduce(shape_.begin(), shape_.end(), 1L, std::multiplies());
  if (random.one_in(2)) {
    std::vector<size_t> order(shape_.size());
    std::iota(order.begin(), order.end(), 0);
    random.shuffle(order);
    strides_.resize(shape_.size());
    span = random.between(1, 2);
    for (const size_t d : order) {
      strides_[d] = span;
      span = (span * shape_[d]) + random.below(2);
    }
  }
  offsets_ = offsets_of(shape_, strides_);
  memory_.resize(((span * dtype.size / 8) + 1) * 8 + (2 * kMargin));
  for (size_t at = 0; at < memory_.size(); at += 8) {
    uint64_t bits = random.bits();
    // Finite floats of like size, whose sum shows the order in which they were added.
    if (dtype == kFloat32) bits = (bits & 0x81ffffff81ffffffULL) | 0x3e0000003e000000ULL;
    std::memcpy(&memory_[at], &bits, 8);
  }
  initial_ = expected_ = memory_;
}

Array Tensor::array() { return {&memory_[kMargin], dtype_, shape_, strides_}; }

Values Tensor::initial_values() const {
  Values values(offsets_.size());
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&values[i], &initial_[kMargin + (offsets_[i] * dtype_.size)], dtype_.size);
  }
  return values;
}

void Tensor::expect(const Values& values) {
  for (const uint64_t value : values) {
    const size_t at = kMargin + (offsets_.at(expected_count_++) * dtype_.size);
    std::memcpy(&expected_[at], &value, dtype_.size);
  }
}

void Tensor::reuse() {
  std::memset(memory_.data(), 0x5a, memory_.size());
  initial_ = memory_;
}

}  // namespace pgsdk::test
