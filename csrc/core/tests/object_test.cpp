// Objects, alone and in the deliveries of collectives.
#include "core/tests/simulator.h"

namespace pgsdk::test {
namespace {

// What a serialized object should hold once it has arrived.
struct Contents {
  std::string manifest;
  std::vector<std::string> segments;

  std::shared_ptr<SerializedObject> fill(Random& random, Call& owner, int most) {
    manifest.assign(random.pick({0, 5, 16, most}), static_cast<char>(random.bits()));
    Arrays arrays;
    for (int left = random.pick({0, 1, 4}); left > 0; --left) {
      Tensor& tensor = owner.add(random, random_dtype(random), random_shape(random, most));
      arrays.push_back(tensor.array());
      std::string& bytes = segments.emplace_back();
      for (const uint64_t value : tensor.initial_values()) {
        bytes.append(reinterpret_cast<const char*>(&value), arrays.back().dtype.size);
      }
    }
    return std::make_shared<SerializedObject>(manifest, arrays);
  }

  void check(SerializedObject& object) const {
    CHECK(object.complete() && object.manifest() == manifest);
    CHECK(object.segments().size() == segments.size());
    for (size_t i = 0; i < segments.size(); ++i) {
      const SerializedObject::Segment& got = object.segments()[i];
      CHECK(std::string_view(reinterpret_cast<char*>(got.memory.get()), got.bytes) == segments[i]);
    }
  }
};

// A collective in which some ranks' objects go to all.
struct Sharing {
  Sharing(Random& random, int size, int most) : calls(new_calls(size)), contents(size) {
    std::vector<ObjectExchange::Objects> by_rank(size, ObjectExchange::Objects(size));
    const int root = random.one_in(2) ? random.below(size) : -1;
    for (int origin = 0; origin < size; ++origin) {
      if (root >= 0 && origin != root) continue;
      for (ObjectExchange::Objects& objects : by_rank)
        objects[origin] = std::make_shared<SerializedObject>();
      by_rank[origin][origin] = contents[origin].fill(random, *calls[origin], most);
    }
    for (int rank = 0; rank < size; ++rank) {
      Collective& collective = calls[rank]->collective({rank, size}).barrier();
      collective.objects = std::make_unique<ObjectExchange>(Membership{rank, size}, by_rank[rank]);
    }
    objects = std::move(by_rank);
  }

  void check(size_t rank) const {
    for (size_t origin = 0; origin < calls.size(); ++origin) {
      if (origin != rank && objects[rank][origin]) contents[origin].check(*objects[rank][origin]);
    }
  }

  Calls calls;
  std::vector<Contents> contents;
  std::vector<ObjectExchange::Objects> objects;
};

std::vector<Sharing> share_among_other_work(Random& random, Simulator& sim, int size) {
  std::vector<Sharing> all;
  for (int i = 0; i < 3; ++i) {
    sim.issue(all.emplace_back(random, size, size > 5 ? 40 : random.pick({8, 3000})).calls);
    if (random.one_in(2)) sim.issue_workload(1, 40);
  }
  return all;
}

TEST(objects_reach_every_rank_even_if_all_close_at_once, 30) {
  const int size = random.pick({2, 2, 3, 5, 9, 23});
  Simulator sim(random, size);
  const std::vector<Sharing> all = share_among_other_work(random, sim, size);
  for (int rank = 0; rank < size; ++rank) {
    if (!random.one_in(4)) sim.close(rank);
  }
  sim.settle();
  sim.check_all_succeeded();
  for (const Sharing& sharing : all) {
    for (int rank = 0; rank < size; ++rank) sharing.check(rank);
  }
}

TEST(a_death_leaves_each_delivery_whole_or_failed, 40) {
  const int size = random.pick({2, 3, 10});
  Simulator sim(random, size);
  const std::vector<Sharing> all = share_among_other_work(random, sim, size);
  const int victim = random.below(size);
  sim.run(random.below(300));
  sim.kill(victim);
  sim.settle();
  for (const Sharing& sharing : all) {
    for (int rank = 0; rank < size; ++rank) {
      const SharedFailure& failure = sharing.calls[rank]->failure;
      if (rank == victim) continue;
      failure ? check_failure(failure, Cause::kPeer, {victim}) : sharing.check(rank);
    }
  }
  CHECK(sim.elapsed() < 1s);
}

TEST(a_copy_of_an_object_owns_what_it_holds, 20) {
  Call owner;
  Contents contents;
  const std::shared_ptr<SerializedObject> copy = contents.fill(random, owner, 9000)->copy();
  owner.tensors.clear();
  contents.check(*copy->copy());
}

TEST(an_object_past_a_limit_is_refused_before_it_is_allocated, 1) {
  const auto refusal = [](const std::vector<uint64_t>& words) -> std::string {
    try {
      SerializedObject().write(1, std::as_bytes(std::span(words)));
    } catch (const ProtocolError& error) {
      return error.what();
    }
    return "";
  };
  CHECK(refusal({0, 0}).empty() && refusal({0, 2, 16, 0, 7, 7}).empty());
  CHECK(refusal({0, 0, 0}).ends_with("past the end of an object"));
  CHECK(refusal({kMaxManifestBytes + 1, 0}).ends_with(std::to_string(kMaxManifestBytes)));
  CHECK(refusal({0, UINT64_MAX / 8 + 1}).ends_with(std::to_string(kMaxSegments)));
  CHECK(refusal({0, 2, 16, UINT64_MAX}).ends_with(std::to_string(kMaxObjectBytes)));
  CHECK(refusal({0, 2, kMaxObjectBytes, 1}).ends_with(std::to_string(kMaxObjectBytes)));
}

}  // namespace
}  // namespace pgsdk::test
