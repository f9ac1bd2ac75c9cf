// Real links between the ranks of one process, over socket pairs and memory files.
#pragma once

#include <array>
#include <functional>

#include "core/common/descriptor.h"
#include "core/tests/runner.h"
#include "core/transport/link.h"

namespace pgsdk::test {

enum class Medium : uint8_t { kShm, kTcp };

// With small buffers, a frame is written and read in several parts.
std::array<Descriptor, 2> socket_pair(bool small_buffers);
Descriptor memory_file(size_t bytes);
// The links that `rank` and `peer` hold. They are sized for a group of `nominal_size`, so that a
// small group can have the small frames and rings of a large one.
std::array<std::unique_ptr<Link>, 2> link_pair(Medium transport, int rank, int peer,
                                               int nominal_size, bool small_buffers,
                                               int streams = 1);
// By rank.
std::vector<Links> mesh_of(Medium transport, int size, int nominal_size, int streams = 1);
// By rank, with a random transport and size for each pair.
std::vector<Links> random_mesh(Random& random, int size);

// While one lives, engines that this thread runs seem to have a core each, so that they expose what
// they would then. It counts the bytes that they fetch.
class SeparateCores {
 public:
  SeparateCores();
  SeparateCores(const SeparateCores&) = delete;
  ~SeparateCores();

  int last_core = 0;
  size_t fetched = 0;
};

// While one lives, `count` allocations in a row fail, after the first `skipped`. Only those of the
// core's own threads count, and those inside `survived`.
class FailingAllocations {
 public:
  FailingAllocations(int skipped, int count);
  FailingAllocations(const FailingAllocations&) = delete;
  ~FailingAllocations();

  // False if `call` threw bad_alloc or a Failure.
  static bool survived(const std::function<void()>& call);
};

// Runs `body(index)` on `count` threads, and throws what any of them threw.
void on_threads(int count, const std::function<void(int)>& body);

}  // namespace pgsdk::test
