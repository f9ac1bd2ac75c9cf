// Real connection managers on loopback, and groups whose links open through them.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>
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

Descriptor listen_on(const void* address, socklen_t length) {
  const auto* target = static_cast<const sockaddr*>(address);
  Descriptor listener(checked(socket(target->sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket"));
  checked(bind(listener.get(), target, length), "binding");
  checked(listen(listener.get(), SOMAXCONN), "listening");
  return listener;
}

// The members of a root group, on random hosts.
struct Family {
  Family(Random& random, int size) {
    std::vector<std::array<Descriptor, 2>> listeners;
    const int hosts = random.pick({1, 3, 1000});
    for (int seat = 0; seat < size; ++seat) {
      const std::string name = std::to_string(getpid()) + "-" + std::to_string(random.bits());
      sockaddr_un local{AF_UNIX, {}};
      const size_t length = ("pgsdk-" + name).copy(local.sun_path + 1, sizeof(local.sun_path) - 1);
      sockaddr_in loopback{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
      socklen_t bytes = sizeof(loopback);
      listeners.push_back({listen_on(&loopback, bytes),
                           listen_on(&local, offsetof(sockaddr_un, sun_path) + 1 + length)});
      getsockname(listeners.back()[0].get(), reinterpret_cast<sockaddr*>(&loopback), &bytes);
      contacts.push_back({name, "127.0.0.1", ntohs(loopback.sin_port), random.below(hosts)});
    }
    for (auto& [tcp, local] : listeners) {
      boards.push_back(ConnectionManager::create(std::move(tcp), std::move(local), kKey, contacts,
                                                 boards.size()));
    }
  }

  std::shared_ptr<GroupConnections> line(int seat, int number) const {
    std::vector<int> seats(boards.size());
    std::iota(seats.begin(), seats.end(), 0);
    return std::make_shared<GroupConnections>(boards[seat], id_of(number), seats);
  }

  static GroupId id_of(int number) {
    return {1, static_cast<char>(number), static_cast<char>(number / 256)};
  }

  std::vector<Contact> contacts;
  std::vector<std::shared_ptr<ConnectionManager>> boards;
};

template <typename Condition>
void until(const Condition& condition) {
  const TimePoint limit = Clock::now() + 30s;
  while (!condition()) {
    CHECK(Clock::now() < limit, "the condition never held");
    std::this_thread::sleep_for(100us);
  }
}

GroupConnections::Stage settled(const GroupConnections& line, InitialRank peer) {
  until([&] { return line.stage(peer) > GroupConnections::Stage::kOpening; });
  return line.stage(peer);
}

void check_joined(GroupConnections& near, GroupConnections& far) {
  CHECK(settled(near, far.rank()) == GroupConnections::Stage::kArrived, near.trouble(far.rank()));
  CHECK(settled(far, near.rank()) == GroupConnections::Stage::kArrived, far.trouble(near.rank()));
  const Wires one = near.take(far.rank());
  const Wires other = far.take(near.rank());
  CHECK(one.shared == near.shares_memory(far.rank()) && one.shared == other.shared);
  for (const auto wire : {&Wires::first, &Wires::second}) {
    if (one.shared && wire == &Wires::second) continue;
    char byte = 0;
    CHECK(write((one.*wire).get(), "!", 1) == 1);
    until([&] { return read((other.*wire).get(), &byte, 1) == 1; });
    CHECK(byte == '!');
  }
}

TEST(calls_that_cross_give_one_link, 10) {
  const Family family(random, 2);
  for (int number = 0; number < 20; ++number) {
    const std::array lines = {family.line(0, number), family.line(1, number)};
    const TimePoint start = Clock::now() + 200us;
    for (const int rank : {0, 1})
      lines[rank]->open(static_cast<InitialRank>(1 - rank), start + 1us * random.below(60));
    check_joined(*lines[0], *lines[1]);
  }
}

TEST(a_link_waits_for_its_group_and_is_refused_after_it, 6) {
  Family family(random, 2);
  const int seat = random.below(2);
  const auto peer = static_cast<InitialRank>(1 - seat);
  const auto probed = [&](GroupConnections& line, GroupConnections::Standing expected) {
    until([&] { return line.probe(peer), line.standing(peer) == expected; });
  };
  family.line(1 - seat, 9);  // a connection manager answers from its first line on
  const auto early = family.line(seat, 0);
  early->open(peer, Clock::now());
  CHECK(settled(*early, peer) == GroupConnections::Stage::kArrived);
  CHECK(early->standing(peer) == GroupConnections::Standing::kAbsent);
  auto late = family.line(1 - seat, 0);
  check_joined(*early, *late);
  probed(*early, GroupConnections::Standing::kPresent);
  late.reset();
  probed(*early, GroupConnections::Standing::kClosed);

  late = family.line(1 - seat, 1);
  CHECK(late->seal(early->rank()));
  family.line(1 - seat, 2);
  for (const int number : {1, 2, 3}) {
    if (number == 3) late.reset(), family.boards[1 - seat].reset();
    const auto line = family.line(seat, number);
    line->open(peer, Clock::now());
    CHECK(settled(*line, peer) == GroupConnections::Stage::kFailed);
    CHECK(line->standing(peer) == (number == 3 ? GroupConnections::Standing::kNoListener
                                               : GroupConnections::Standing::kClosed));
  }
}

TEST(a_caller_without_the_key_or_sealed_memory_gets_no_link, 4) {
  const Family family(random, 2);
  const auto line = family.line(0, 0);
  const Request request{
      .purpose = Request::Purpose::kLink, .rank = InitialRank{1}, .group = Family::id_of(0)};
  const auto call = [&](const std::string& key, bool local, const Descriptor* memory) {
    Handshake handshake(key, family.contacts[0], local, request, memory);
    until([&] { return handshake.advance() != Handshake::State::kUnderWay; });
    return handshake;
  };
  const Descriptor unsealed = memory_file(4096);
  CHECK(call("a guess", false, nullptr).state() == Handshake::State::kFailed);
  CHECK(call("a guess", true, &unsealed).state() == Handshake::State::kHungUp);
  CHECK(call(kKey, true, &unsealed).answer() == Answer::kNoMemory);
  CHECK(call(kKey, true, nullptr).answer() == Answer::kNoMemory);
  CHECK(line->stage(request.rank) == GroupConnections::Stage::kDormant);
}

// Each rank makes its subgroups in an order of its own, and leaves its work to the progress
// threads, so a lost wake-up ends in a deadline.
TEST(subgroups_give_right_results_over_links_that_open_on_demand, 8) {
  const int size = random.pick({3, 5, 11});
  Family family(random, size);
  struct Part {
    int number;
    std::vector<int> seats;
    Calls calls;
  };
  std::vector<std::vector<Part>> parts(size);
  for (int number = 0; number < 3; ++number) {
    std::vector<int> seats(size);
    std::iota(seats.begin(), seats.end(), 0);
    random.shuffle(seats);
    const int count = random.between(std::max(2, size - 2), size);
    seats.resize(count);
    for (const int seat : seats) parts[seat].push_back({number, seats, {}});
    for (int turn = 0; turn < 4; ++turn) {
      const int from = random.below(count);
      const int to = (from + random.between(1, count - 1)) % count;
      const Calls pair = random_transfer(random, count, from, to, turn, random_shape(random, 9000));
      parts[seats[from]].back().calls.push_back(pair[0]);
      parts[seats[to]].back().calls.push_back(pair[1]);
      if (turn % 2 == 0) continue;
      const Calls calls = random_collective(random, count, 300, {}, false);
      for (int rank = 0; rank < count; ++rank)
        parts[seats[rank]].back().calls.push_back(calls[rank]);
    }
  }
  for (std::vector<Part>& own : parts) random.shuffle(own);
  on_threads(size, [&](int seat) {
    GroupBootstrap root(std::exchange(family.boards[seat], nullptr), size);
    std::vector<std::shared_ptr<Communicator>> groups;
    for (const Part& part : parts[seat]) {
      groups.push_back(root.derive(Family::id_of(part.number), part.seats).start("test", true, {}));
      for (const auto& call : part.calls) groups.back()->submit(call->operation);
    }
    root.close();
    for (size_t index = 0; index < groups.size(); ++index) {
      for (const auto& call : parts[seat][index].calls) {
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
