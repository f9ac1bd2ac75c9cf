#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace pgsdk {

// A shape or a list of strides. Most have few dimensions, and then need no allocation.
class Extents {
 public:
  Extents() = default;
  explicit Extents(std::span<const int64_t> values) : size_(values.size()) {
    if (size_ > few_.size()) many_.assign(values.begin(), values.end());
    for (size_t i = 0; i < few_.size() && i < size_; ++i) few_[i] = values[i];
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  void clear() { *this = {}; }
  const int64_t* data() const { return many_.empty() ? few_.data() : many_.data(); }
  const int64_t* begin() const { return data(); }
  const int64_t* end() const { return data() + size_; }
  int64_t operator[](size_t index) const { return data()[index]; }
  bool operator==(std::span<const int64_t> other) const { return std::ranges::equal(*this, other); }
  bool operator==(const Extents& other) const { return std::ranges::equal(*this, other); }
  std::vector<int64_t> to_vector() const { return {begin(), end()}; }

 private:
  size_t size_ = 0;
  std::array<int64_t, 4> few_{};
  std::vector<int64_t> many_;
};

}  // namespace pgsdk
