#include "core/protocol/local_work.h"

#include <algorithm>
#include <array>

#include "core/common/limits.h"

namespace pgsdk {

const Array& LocalWork::allocate(DType dtype, std::span<const int64_t> shape) {
  Array array(nullptr, dtype, shape);
  auto memory = std::make_unique_for_overwrite<std::byte[]>(array.bytes);
  array.data = memory.get();
  return buffers_.emplace_back(Buffer{std::move(memory), std::move(array)}).array;
}

void LocalWork::add(Arrays sources, Array target, Kernel kernel) {
  Step step{std::move(sources), {}, std::move(kernel)};
  step.arrays.push_back(std::move(target));
  for (const Array& array : step.arrays) step.cursors.emplace_back(array);
  steps_.push_back(std::move(step));
}

Cursor LocalWork::add_copy_of(const Cursor& source) {
  const Cursor copy(allocate({}, std::array{static_cast<int64_t>(source.remaining())}));
  steps_.push_back({{}, {source, copy}, nullptr});
  return copy;
}

void LocalWork::list_accesses(Accesses& accesses) const {
  for (const Step& step : steps_) {
    for (const Array& array : step.arrays) {
      add_accesses({&array, 1}, &array == &step.arrays.back(), accesses);
    }
  }
}

bool LocalWork::advance() {
  if (finished()) return false;
  Step& step = steps_[next_];
  Cursor& target = step.cursors.back();
  const size_t length = std::min(target.remaining(), kMaxChunk);
  scratch_.resize(std::max(scratch_.size(), step.cursors.size() * length));
  chunks_.clear();
  for (size_t i = 0; i + 1 < step.cursors.size(); ++i) {
    chunks_.push_back(step.cursors[i].read(length, scratch_.data() + (i * length)).data());
  }
  if (step.kernel && length > 0) {
    target.fill(length, scratch_.data() + (chunks_.size() * length),
                [&](std::byte* out) { step.kernel(out, chunks_, length); });
  } else {
    target.write({chunks_[0], length});
  }
  if (target.remaining() == 0) ++next_;
  return true;
}

}  // namespace pgsdk
