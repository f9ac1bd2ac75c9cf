#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/common/limits.h"
#include "core/memory/array.h"

namespace pgsdk {

// A copy of a collective's outputs, which a failure restores. It is taken when the collective's
// turn comes, because earlier ones may still write to them. It is taken in chunks, so that no call
// is held up for long.
class Backup {
 public:
  void add(const Arrays& arrays) {
    const Cursor all(arrays);
    parts_.push_back({all, all, std::make_unique_for_overwrite<std::byte[]>(all.remaining())});
  }

  bool save_some() {
    for (Part& part : parts_) {
      if (part.unsaved.remaining() == 0) continue;
      std::byte* to = part.bytes.get() + part.saved();
      const Bytes chunk = part.unsaved.read(std::min(part.unsaved.remaining(), kMaxChunk), to);
      if (chunk.data() != to) std::ranges::copy(chunk, to);
      return true;
    }
    return false;
  }

  void restore() {
    for (Part& part : parts_) part.all.write({part.bytes.get(), part.saved()});
  }

 private:
  struct Part {
    size_t saved() const { return all.remaining() - unsaved.remaining(); }

    Cursor all;
    Cursor unsaved;
    std::unique_ptr<std::byte[]> bytes;
  };

  std::vector<Part> parts_;
};

}  // namespace pgsdk
