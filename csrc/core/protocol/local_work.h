#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "core/memory/array.h"
#include "core/protocol/hazards.h"

namespace pgsdk {

// Local copies that belong to an operation. They run when it is that operation's turn, because
// earlier operations may still write their sources. They run in chunks, so that no call is held up
// for long. Not thread-safe.
class LocalWork {
 public:
  // Makes `bytes` of the target from as many of each source. It must not block or throw.
  using Kernel =
      std::function<void(std::byte* out, std::span<const std::byte* const> in, size_t bytes)>;

  // Contiguous memory with that dtype and shape, which lives as long as this does.
  const Array& allocate(DType dtype, std::span<const int64_t> shape);
  // All of these arrays have the same size. Without a kernel, the one source is copied.
  void add(Arrays sources, Array target, Kernel kernel = nullptr);
  // Copies what `source` walks to memory of its own, and returns a cursor on that.
  Cursor add_copy_of(const Cursor& source);

  bool finished() const { return next_ == steps_.size(); }
  // Does one chunk. Returns false if it was finished already.
  bool advance();

  // Adds the arrays that `add` was given.
  void list_accesses(Accesses& accesses) const;

 private:
  struct Buffer {
    std::unique_ptr<std::byte[]> memory;
    Array array;
  };
  // In both lists, the target is last.
  struct Step {
    Arrays arrays;
    std::vector<Cursor> cursors;
    Kernel kernel;
  };

  std::list<Buffer> buffers_;
  std::deque<Step> steps_;
  size_t next_ = 0;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> chunks_;
};

}  // namespace pgsdk
