// Real connection managers on loopback, and groups whose links open through them.
#include <unistd.h>

#include <numeric>

#include "core/bootstrap/group_bootstrap.h"
#include "core/common/hmac.h"
#include "core/tests/call.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

const std::string kKey = "what all members know";

std::string hex(const Sha256& digest) {
  std::string text;
  for (const uint8_t byte : digest)
    text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  return text;
}

TEST(sha256_and_hmac_give_the_known_digests, 1) {
  // By OpenSSL, at the lengths where the padding changes.
  CHECK(hex(sha256(std::string(0, '\xe9'))) ==
        "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  CHECK(hex(sha256(std::string(55, '\xe9'))) ==
        "4360c08f65b8587805be341bb5578175f084778be8516ca7d454bb777c392817");
  CHECK(hex(sha256(std::string(56, '\xe9'))) ==
        "122c3722de62b26d87b9c9052858242407aa9bf046f765b4f068b91aac77810d");
  CHECK(hex(sha256(std::string(64, '\xe9'))) ==
        "c474a957abb73dee49898fdd83f1c6bbee90ea6044f30087a106653afd613297");
  CHECK(hex(sha256(std::string(1000, '\xe9'))) ==
        "806d004c8140cb97eaa531c35d41c7209641b75e93d04813e7d256c28ef946ca");
  CHECK(hex(hmac_sha256(std::string(4, '\xaa'), "pgsdk")) ==
        "329eb01ff2410108b25968ed79c16447a796857ef359e926178159a57ae35b19");
  CHECK(hex(hmac_sha256(std::string(64, '\xaa'), "pgsdk")) ==
        "9a0f525c08065ae420f757d4d3fbccbaf141708b98d90edd9b067c88e4f290c9");
  CHECK(hex(hmac_sha256(std::string(131, '\xaa'), "pgsdk")) ==
        "f414f644fc402e56a2fc06beb353d5e623e8ae38baa87a67699989faab954066");
  const Sha256 proof = sha256("");
  std::string given(proof.begin(), proof.end());
  CHECK(same_proof(proof, given) && !same_proof(proof, given.substr(1)));
  given[random.below(given.size())] ^= 1;
  CHECK(!same_proof(proof, given));
}

// The members of a root group, on random hosts.
struct Members {
  Members(Random& random, int size) {
    const int hosts = random.pick({1, 3, 1000});
    for (int member = 0; member < size; ++member) {
      const std::string name = std::to_string(getpid()) + "-" + std::to_string(random.bits());
      managers.push_back(ConnectionManager::create(name, {"127.0.0.1", "127.0.0.3"}));
      contacts.push_back({name, "127.0.0.1", managers.back()->port(), random.below(hosts)});
      if (random.one_in(3)) contacts.back().streams = {"127.0.0.1", "127.0.0.3", "127.0.0.1"};
    }
    for (int member = 0; member < size; ++member)
      managers[member]->set_members(kKey, contacts, member);
  }

  std::shared_ptr<GroupConnections> group(int member, int number) const {
    std::vector<int> root_ranks(managers.size());
    std::iota(root_ranks.begin(), root_ranks.end(), 0);
    return std::make_shared<GroupConnections>(managers[member], id_of(number), root_ranks);
  }

  static GroupId id_of(int number) {
    return {1, static_cast<char>(number), static_cast<char>(number / 256)};
  }

  std::vector<Contact> contacts;
  std::vector<std::shared_ptr<ConnectionManager>> managers;
};

template <typename Condition>
void until(const Condition& condition) {
  const TimePoint limit = Clock::now() + 30s;
  while (!condition()) {
    CHECK(Clock::now() < limit, "the condition never held");
    std::this_thread::sleep_for(100us);
  }
}

GroupConnections::Stage settled(const GroupConnections& group, InitialRank peer) {
  until([&] { return group.stage(peer) > GroupConnections::Stage::kOpening; });
  return group.stage(peer);
}

void check_joined(GroupConnections& near, GroupConnections& far) {
  CHECK(settled(near, far.rank()) == GroupConnections::Stage::kArrived, near.error(far.rank()));
  CHECK(settled(far, near.rank()) == GroupConnections::Stage::kArrived, far.error(near.rank()));
  const LinkDescriptors one = near.take(far.rank());
  const LinkDescriptors other = far.take(near.rank());
  CHECK(one.shared == near.shares_memory(far.rank()) && one.shared == other.shared);
  CHECK(one.all.size() == other.all.size() && one.all.size() % kLaneCount == 0);
  for (size_t index = 0; index < (one.shared ? 1 : one.all.size()); ++index) {
    char byte = 0;
    CHECK(write(one.all[index].get(), "!", 1) == 1);
    until([&] { return read(other.all[index].get(), &byte, 1) == 1; });
    CHECK(byte == '!');
  }
}

TEST(connections_that_cross_give_one_link, 10) {
  const Members members(random, 2);
  for (int number = 0; number < 20; ++number) {
    const std::array groups = {members.group(0, number), members.group(1, number)};
    const TimePoint start = Clock::now() + 200us;
    for (const int rank : {0, 1})
      groups[rank]->open(static_cast<InitialRank>(1 - rank), start + 1us * random.below(60));
    check_joined(*groups[0], *groups[1]);
  }
}

TEST(a_link_waits_for_its_group_and_is_refused_after_it, 6) {
  Members members(random, 2);
  const int member = random.below(2);
  const auto peer = static_cast<InitialRank>(1 - member);
  const auto probed = [&](GroupConnections& group, GroupConnections::PeerState expected) {
    until([&] { return group.probe(peer), group.peer_state(peer) == expected; });
  };
  members.group(1 - member, 9);  // A connection manager answers only once it has a group.
  const auto early = members.group(member, 0);
  early->open(peer, Clock::now());
  CHECK(settled(*early, peer) == GroupConnections::Stage::kArrived);
  CHECK(early->peer_state(peer) == GroupConnections::PeerState::kAbsent);
  auto late = members.group(1 - member, 0);
  check_joined(*early, *late);
  probed(*early, GroupConnections::PeerState::kPresent);
  late.reset();
  probed(*early, GroupConnections::PeerState::kClosed);

  late = members.group(1 - member, 1);
  CHECK(late->seal(early->rank()));
  members.group(1 - member, 2);
  for (const int number : {1, 2, 3}) {
    if (number == 3) late.reset(), members.managers[1 - member].reset();
    const auto group = members.group(member, number);
    group->open(peer, Clock::now());
    CHECK(settled(*group, peer) == GroupConnections::Stage::kFailed);
    CHECK(group->peer_state(peer) == (number == 3 ? GroupConnections::PeerState::kNoListener
                                                  : GroupConnections::PeerState::kClosed));
  }
}

TEST(a_client_without_the_key_or_sealed_memory_gets_no_link, 4) {
  const Members members(random, 2);
  const auto group = members.group(0, 0);
  const Request request{
      .purpose = Purpose::kLink, .rank = InitialRank{1}, .group = Members::id_of(0)};
  const auto call = [&](const std::string& key, bool local, const Descriptor* memory) {
    Handshake handshake(key, members.contacts[0], local, request, memory);
    until([&] { return handshake.advance() != Handshake::State::kUnderWay; });
    return handshake;
  };
  const Descriptor unsealed = memory_file(4096);
  CHECK(call("a guess", false, nullptr).state() == Handshake::State::kFailed);
  CHECK(call("a guess", true, &unsealed).state() == Handshake::State::kHungUp);
  CHECK(call(kKey, true, &unsealed).answer() == Answer::kNoMemory);
  CHECK(call(kKey, true, nullptr).answer() == Answer::kNoMemory);
  CHECK(group->stage(request.rank) == GroupConnections::Stage::kDormant);
}

TEST(a_channel_carries_long_messages_over_the_first_address_that_accepts, 4) {
  const Members members(random, 1);
  ConnectionManager& manager = *members.managers[0];
  manager.accept_channels(kKey, 1);
  Contact refusing = members.contacts[0];
  refusing.address = "127.0.0.2";
  Channel client(kKey, {refusing, members.contacts[0]}, Purpose::kChannel);
  const std::string message(random.between(1, 8 << 20), 'x');
  client.send(message);
  std::list<Channel> accepted;
  until([&] { return client.receive(0), accepted = manager.take_channels(), !accepted.empty(); });
  until([&] { return client.receive(0), accepted.front().receive(message.size()) == message; });
  CHECK(client.address() == "127.0.0.1");
}

// Each rank makes its subgroups in an order of its own, and leaves its work to the progress
// threads, so a lost wake-up ends in a deadline.
TEST(subgroups_give_right_results_over_links_that_open_on_demand, 8) {
  const int size = random.pick({3, 5, 11});
  Members members(random, size);
  struct Part {
    int number;
    std::vector<int> root_ranks;
    Calls calls;
  };
  std::vector<std::vector<Part>> parts(size);
  for (int number = 0; number < 3; ++number) {
    std::vector<int> root_ranks(size);
    std::iota(root_ranks.begin(), root_ranks.end(), 0);
    random.shuffle(root_ranks);
    const int count = random.between(std::max(2, size - 2), size);
    root_ranks.resize(count);
    for (const int member : root_ranks) parts[member].push_back({number, root_ranks, {}});
    for (int turn = 0; turn < 4; ++turn) {
      const int from = random.below(count);
      const int to = (from + random.between(1, count - 1)) % count;
      const Calls pair = random_transfer(random, count, from, to, turn, random_shape(random, 9000));
      parts[root_ranks[from]].back().calls.push_back(pair[0]);
      parts[root_ranks[to]].back().calls.push_back(pair[1]);
      if (turn % 2 == 0) continue;
      const Calls calls = random_collective(random, count, 300, {}, false);
      for (int rank = 0; rank < count; ++rank)
        parts[root_ranks[rank]].back().calls.push_back(calls[rank]);
    }
  }
  for (std::vector<Part>& own : parts) random.shuffle(own);
  on_threads(size, [&](int member) {
    GroupBootstrap root(std::exchange(members.managers[member], nullptr), size);
    std::vector<std::shared_ptr<Communicator>> groups;
    for (const Part& part : parts[member]) {
      groups.push_back(
          root.derive(Members::id_of(part.number), part.root_ranks).start("test", {true}, {}));
      for (const auto& call : part.calls) groups.back()->submit(call->operation);
    }
    root.close();
    for (size_t index = 0; index < groups.size(); ++index) {
      for (const auto& call : parts[member][index].calls) {
        until([&] { return call->operation->done(); });
        call->retire(call->operation->failure());
        check_success(call->failure);
      }
      groups[index]->close({}, nullptr);
    }
  });
}

}  // namespace
}  // namespace pgsdk::test
