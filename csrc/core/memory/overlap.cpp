#include "core/memory/overlap.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace pgsdk {
namespace {

constexpr size_t kMostComparedInPairs = 1024;

struct Extent {
  uintptr_t begin;
  uintptr_t end;
  const Array* array;
  bool written;
};

Extent extent_of(const Array& array, bool written) {
  const auto begin = reinterpret_cast<uintptr_t>(array.data);
  return {begin, begin + bytes_spanned(array), &array, written};
}

// The array's largest stride, in bytes. It is zero if the array is contiguous.
size_t pitch_of(const Array& array) {
  size_t pitch = 0;
  for (size_t d = 0; d < array.strides.size(); ++d) {
    if (array.shape[d] > 1) pitch = std::max<size_t>(pitch, array.strides[d] * array.dtype.size);
  }
  return pitch;
}

// How far the array reaches within each `pitch` bytes.
size_t width_of(const Array& array, size_t pitch) {
  size_t width = array.contiguous() ? array.bytes : array.dtype.size;
  for (size_t d = 0; d < array.strides.size(); ++d) {
    const size_t step = array.strides[d] * array.dtype.size;
    if (pitch == 0 || step % pitch != 0) width += (array.shape[d] - 1) * step;
  }
  return width;
}

// A quick proof for views such as the columns of a matrix, which saves visiting their elements.
bool take_other_columns(const Array& first, const Array& second) {
  const size_t pitch = std::max(pitch_of(first), pitch_of(second));
  if (pitch == 0) return false;
  const auto column = [&](const Array& array) {
    return reinterpret_cast<uintptr_t>(array.data) % pitch;
  };
  const size_t distance = (column(second) + pitch - column(first)) % pitch;
  return distance >= width_of(first, pitch) && pitch - distance >= width_of(second, pitch);
}

// True if each stride steps over everything that the smaller ones reach.
bool strides_nest(const Array& array) {
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (size_t d = 0; d < array.strides.size(); ++d) {
    if (array.shape[d] > 1) dimensions.emplace_back(array.strides[d], array.shape[d]);
  }
  std::ranges::sort(dimensions);
  int64_t reach = 0;
  for (const auto& [stride, extent] : dimensions) {
    if (stride <= reach) return false;
    reach += stride * (extent - 1);
  }
  return true;
}

template <typename Test>
bool any_element(const Array& array, size_t dimension, uintptr_t address, const Test& test) {
  if (array.contiguous()) return test(address, array.bytes);
  if (dimension == array.shape.size()) return test(address, array.dtype.size);
  for (int64_t i = 0; i < array.shape[dimension]; ++i) {
    const size_t step = i * array.strides[dimension] * array.dtype.size;
    if (any_element(array, dimension + 1, address + step, test)) return true;
  }
  return false;
}

bool keep_to_own_columns(std::span<const Extent> cluster) {
  if (cluster.size() > kMostComparedInPairs) return false;
  for (const Extent& first : cluster) {
    if (!first.written) continue;
    if (!strides_nest(*first.array)) return false;
    for (const Extent& second : cluster) {
      if (&first != &second && !take_other_columns(*first.array, *second.array)) return false;
    }
  }
  return true;
}

// Decides for extents that intersect, with one bit for each element that they span.
bool elements_collide(std::span<Extent> cluster, uintptr_t end) {
  if (std::ranges::none_of(cluster, &Extent::written) || keep_to_own_columns(cluster)) return false;
  const uintptr_t begin = cluster[0].begin;
  size_t unit = cluster[0].array->dtype.size;
  for (const Extent& extent : cluster) {
    unit = std::gcd(unit, std::gcd<size_t, size_t>(extent.array->dtype.size, extent.begin - begin));
  }
  std::partition(cluster.begin(), cluster.end(), [](const Extent& each) { return each.written; });
  std::vector<bool> taken((end - begin) / unit);
  return std::ranges::any_of(cluster, [&](const Extent& extent) {
    return any_element(*extent.array, 0, extent.begin, [&](uintptr_t address, size_t length) {
      for (size_t bit = (address - begin) / unit; length > 0; length -= unit, ++bit) {
        if (taken[bit]) return true;
        taken[bit] = extent.written;
      }
      return false;
    });
  });
}

}  // namespace

size_t bytes_spanned(const Array& array) { return width_of(array, 0); }

bool share_a_byte(const Array& written, const Array& other) {
  const Extent first = extent_of(written, true);
  const Extent second = extent_of(other, false);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  if (first.begin == second.begin || (written.contiguous() && other.contiguous())) return true;
  return !take_other_columns(written, other) && overlaps({&written, 1}, {&other, 1});
}

bool overlaps(std::span<const Array> written, std::span<const Array> read, const Array* ignored) {
  if (written.size() == 1 && read.size() <= 1 && written[0].contiguous()) {
    if (read.empty()) return false;
    const Extent output = extent_of(written[0], true);
    const Extent input = extent_of(read[0], false);
    if (output.end <= input.begin || input.end <= output.begin) return false;
  }
  std::vector<Extent> extents;
  extents.reserve(written.size() + read.size());
  for (const Array& array : written) {
    if (array.bytes > 0) extents.push_back(extent_of(array, true));
  }
  for (const Array& array : read) {
    if (array.bytes > 0 && &array != ignored) extents.push_back(extent_of(array, false));
  }
  if (!std::ranges::is_sorted(extents, {}, &Extent::begin))
    std::ranges::sort(extents, {}, &Extent::begin);
  for (size_t first = 0; first < extents.size();) {
    uintptr_t end = extents[first].end;
    size_t next = first + 1;
    for (; next < extents.size() && extents[next].begin < end; ++next) {
      end = std::max(end, extents[next].end);
    }
    const bool plain = next == first + 1 && extents[first].array->contiguous();
    if (!plain && elements_collide({&extents[first], next - first}, end)) return true;
    first = next;
  }
  return false;
}

}  // namespace pgsdk
