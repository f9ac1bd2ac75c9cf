// Operations that are pending on the same memory.
#include <numeric>

#include "core/engine/engine.h"
#include "core/tests/call.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

using Memory = std::vector<uint32_t>;
using Type = Operation::Type;

// Rows and columns of a matrix with `pitch` columns, or a run of its elements.
struct View {
  Array of(Memory& memory) const { return {&memory[start], kUint32, shape, strides}; }
  std::vector<int64_t> offsets() const {
    std::vector<int64_t> all = offsets_of(shape, strides);
    for (int64_t& offset : all) offset += start;
    return all;
  }

  int64_t start;
  Shape shape;
  Shape strides;
};

View random_view(Random& random, const Shape& shape, int pitch, size_t elements) {
  const bool strided = random.one_in(2);
  const int64_t span = strided ? ((shape[0] - 1) * pitch) + shape[1] : shape[0] * shape[1];
  // Often at the very start, so that many views are the same.
  const int start = random.one_in(3) ? 0 : random.below(elements - span + 1);
  return {start, shape, strided ? Shape{pitch, 1} : Shape{}};
}

TEST(two_views_conflict_if_and_only_if_they_share_an_element, 3000) {
  Memory memory(120);
  std::array<View, 2> views;
  for (View& view : views) {
    const int pitch = random.pick({4, 6, 12});
    view = random_view(random, {random.between(1, 6), random.between(1, 4)}, pitch, memory.size());
  }
  const std::vector<int64_t> offsets = views[0].offsets();
  const bool shared = std::ranges::find_first_of(offsets, views[1].offsets()) != offsets.end();
  const std::array arrays = {views[0].of(memory), views[1].of(memory)};
  CHECK(conflict({arrays[0], true}, {arrays[1], random.one_in(2)}) == shared);
  CHECK(conflict({arrays[0], false}, {arrays[1], true}) == shared);
  CHECK(!conflict({arrays[0], false}, {arrays[1], false}));
}

// Ranks whose calls all use one small piece of memory, and that wait only when they are refused.
class Program {
 public:
  Program(Random& random, int size, int rows) : random_(random), rows_(rows), ranks_(size) {
    std::vector<Links> mesh = random_mesh(random, size);
    for (int rank = 0; rank < size; ++rank) {
      ranks_[rank].engine = std::make_unique<Engine>("test", rank, std::move(mesh[rank]));
      ranks_[rank].memory.resize(3 * rows * kPitch);
      for (uint32_t& value : ranks_[rank].memory) value = random.bits();
      ranks_[rank].expected = ranks_[rank].memory;
    }
  }

  void add_random_step() {
    const Shape shape{random_.between(1, rows_), random_.between(1, kPitch)};
    std::vector<View> views;
    for (const Rank& rank : ranks_) {
      views.push_back(random_view(random_, shape, kPitch, rank.memory.size()));
    }
    const int from = random_.below(size());
    const int to = (from + random_.between(1, size() - 1)) % size();
    const int kind = random_.below(4);
    kind == 0 ? allreduce(views) : kind == 1 ? broadcast(views, from) : transfer(views, from, to);
  }

  void run() {
    for (int turns = 0; !std::ranges::all_of(ranks_, &Rank::finished); ++turns) {
      CHECK(turns < 1'000'000, "it hangs");
      Rank& rank = ranks_[random_.below(size())];
      while (!rank.calls.empty() && !random_.one_in(4) && submit(rank)) rank.calls.pop_front();
      if (rank.calls.empty() && !std::exchange(rank.left, true)) rank.engine->leave({});
      rank.engine->advance({});
      rank.engine->check_peers({});
      check_success(rank.engine->failure());
      rank.engine->ended().clear();
    }
    for (const Rank& rank : ranks_) CHECK(rank.memory == rank.expected);
  }

 private:
  static constexpr int kPitch = 16;
  using Maker = std::function<std::shared_ptr<Operation>()>;

  struct Rank {
    bool finished() const { return left && engine->idle() && !engine->has_messages_to_send(); }

    Memory memory;
    Memory expected;
    std::deque<Maker> calls;
    std::unique_ptr<Engine> engine;
    bool left = false;
  };

  int size() const { return static_cast<int>(ranks_.size()); }

  // False if the call must be made again.
  bool submit(Rank& rank) {
    const std::shared_ptr<Operation> operation = rank.calls.front()();
    operation->timeout = 60s;
    try {
      rank.engine->submit(operation, {});
    } catch (const Failure& failure) {
      check_failure(std::make_shared<Failure>(failure), Cause::kUsage, {}, "with recv(");
      return false;
    }
    if (operation->type != Type::kRecv || !random_.one_in(3)) return true;
    cancel(rank, operation);
    return false;
  }

  // At any stage of its message.
  void cancel(Rank& rank, const std::shared_ptr<Operation>& recv) {
    for (int turns = random_.pick({0, 3, 10, 100}); turns > 0 && !recv->done(); --turns) {
      ranks_[random_.below(size())].engine->advance({});
    }
    const auto failure = std::make_shared<const Failure>(Cause::kAborted, "cancelled");
    rank.engine->cancel(static_cast<Transfer&>(*recv), failure);
    CHECK(recv->done());
  }

  void copy(const std::vector<View>& views, int from, int to) {
    const std::vector<int64_t> sources = views[from].offsets();
    const std::vector<int64_t> targets = views[to].offsets();
    for (size_t i = 0; i < sources.size(); ++i) {
      ranks_[to].expected[targets[i]] = ranks_[from].expected[sources[i]];
    }
  }

  template <typename Call>
  void add_collective(const std::vector<View>& views, const Call& call) {
    for (int rank = 0; rank < size(); ++rank) {
      ranks_[rank].calls.emplace_back([=, this] {
        std::shared_ptr<Operation> collective;
        call(Caller{{rank, size()}, collective}, Arrays{views[rank].of(ranks_[rank].memory)});
        return collective;
      });
    }
  }

  void allreduce(const std::vector<View>& views) {
    const std::vector<int64_t> sums = views[0].offsets();
    for (int rank = 1; rank < size(); ++rank) {
      const std::vector<int64_t> operands = views[rank].offsets();
      for (size_t i = 0; i < sums.size(); ++i) {
        ranks_[0].expected[sums[i]] += ranks_[rank].expected[operands[i]];
      }
    }
    for (int rank = 1; rank < size(); ++rank) copy(views, 0, rank);
    add_collective(views, [](Caller call, Arrays own) { call.allreduce(own, ReduceOp::kSum); });
  }

  void broadcast(const std::vector<View>& views, int root) {
    for (int rank = 0; rank < size(); ++rank) copy(views, root, rank);
    add_collective(views, [root](Caller call, Arrays own) { call.broadcast(own, root); });
  }

  void transfer(const std::vector<View>& views, int from, int to) {
    copy(views, from, to);
    const int tag = random_.below(2);
    for (const int rank : {from, to}) {
      ranks_[rank].calls.emplace_back([=, this] {
        return std::make_shared<Transfer>(
            rank == from ? Type::kSend : Type::kRecv, Membership{rank, size()},
            views[rank].of(ranks_[rank].memory), from + to - rank, tag);
      });
    }
  }

  Random& random_;
  int rows_;
  std::vector<Rank> ranks_;
};

TEST(calls_on_the_same_memory_give_the_result_of_their_order, 60) {
  const SeparateCores cores;
  Program program(random, random.between(2, 3), random.pick({2, 40, 3000}));
  for (int step = 0; step < 30; ++step) program.add_random_step();
  program.run();
}

}  // namespace
}  // namespace pgsdk::test
