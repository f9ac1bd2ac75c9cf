#include "core/bootstrap/connection_manager.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/common/limits.h"
#include "core/common/thread.h"
#include "core/memory/sealed_file.h"
#include "core/transport/shm/shm_transport.h"
#include "core/transport/tcp/tcp_transport.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;
using StatusSource = std::function<std::string()>;
using Stage = GroupConnections::Stage;
using PeerState = GroupConnections::PeerState;

// How many unfinished handshakes are kept, beyond the expected ones. Past that, the oldest is
// dropped.
constexpr size_t kMaxStrangers = 16;
// How long a client has for its handshake, and to read a status.
constexpr Duration kClientTime = 10s;
// With no descriptor left a listener stays readable, so the thread would spin without this pause.
constexpr Duration kAcceptPause = 20ms;
constexpr int kMaxReporters = 4;

PeerState peer_state_after(const Dial& dial, Dial::State state) {
  if (state == Dial::State::kNoListener) return PeerState::kNoListener;
  if (state != Dial::State::kAnswered) return PeerState::kUnknown;
  if (dial.answer() == Answer::kClosed) return PeerState::kClosed;
  const bool absent = dial.answer() == Answer::kParked || dial.answer() == Answer::kAbsent;
  return absent ? PeerState::kAbsent : PeerState::kPresent;
}

// Sends a message for each source that has one, and an empty one to end the report.
void send_status(Channel& channel, const std::vector<StatusSource>& sources) {
  const TimePoint until = Clock::now() + kClientTime;
  try {
    for (const StatusSource& source : sources) {
      if (const std::string text = source(); !text.empty()) channel.send(text);
      channel.flush(until);
      if (Clock::now() >= until) return;
    }
    channel.send({});
    channel.flush(until);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the reader misses the end
  }
}

}  // namespace

ConnectionManager::Outgoing::Outgoing(GroupConnections& group, InitialRank peer, Request request,
                                      size_t memory_bytes, TimePoint start)
    : group(group), peer(peer), dial(group.contact(peer), request, memory_bytes, start) {}

std::shared_ptr<ConnectionManager> ConnectionManager::create(
    std::string name, const std::vector<std::string>& addresses) {
  // A forked child has neither the thread nor the descriptors, and must touch nothing.
  return {new ConnectionManager(std::move(name), addresses), [](const ConnectionManager* manager) {
            if (!manager->forked()) delete manager;
          }};
}

ConnectionManager::ConnectionManager(std::string name, const std::vector<std::string>& addresses)
    : name_(std::move(name)),
      tcp_listeners_(listen_at_each(addresses)),
      unix_listener_(listen_at({name_, ""}, true)),
      wakeup_(make_eventfd()),
      spare_(Descriptor::duplicate(wakeup_.get())) {}

ConnectionManager::~ConnectionManager() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake();
  if (thread_.joinable()) thread_.join();
}

int ConnectionManager::accept_channels(std::string key, size_t expected) {
  if (forked()) throw ChannelError("a forked child cannot use its parent's listener");
  const std::scoped_lock lock(mutex_);
  key_ = std::move(key);
  expected_clients_ = expected;
  start();
  return channel_event_.emplace(make_eventfd()).get();
}

std::list<Channel> ConnectionManager::take_channels() {
  if (forked()) return {};
  const std::scoped_lock lock(mutex_);
  if (channel_shortage_ != 0) {
    throw SystemError(std::exchange(channel_shortage_, 0), "accepting a connection");
  }
  eventfd_t count = 0;
  if (channel_event_ && !channels_.empty()) eventfd_read(channel_event_->get(), &count);
  return std::exchange(channels_, {});
}

void ConnectionManager::refuse_channels() {
  if (forked()) return;
  const std::scoped_lock lock(mutex_);
  channel_event_.reset();
  channels_.clear();
  channel_shortage_ = 0;
}

void ConnectionManager::set_stacks(std::function<std::string()> stacks) {
  const std::scoped_lock lock(mutex_);
  stacks_ = std::move(stacks);
}

void ConnectionManager::set_members(std::string key, std::vector<Contact> contacts, int own_rank) {
  const std::scoped_lock lock(mutex_);
  key_ = std::move(key);
  contacts_ = std::move(contacts);
  own_rank_ = own_rank;
  // Each member may dial a link and a probe.
  const size_t streams = std::max<size_t>(1, contacts_.at(own_rank).streams.size());
  expected_clients_ = ((streams * kLaneCount) + 1) * contacts_.size();
}

void ConnectionManager::start() {
  if (!thread_.joinable()) thread_ = start_thread("pgsdk-links", [this] { run(); });
}

void ConnectionManager::add(GroupConnections& group) {
  start();
  if (closed_.contains(group.id_) || !groups_.emplace(group.id_, &group).second) {
    refuse("this group has been made before.");
  }
  auto parked = parked_.lower_bound({group.id_, {}});
  for (; parked != parked_.end() && parked->first.first == group.id_;
       parked = parked_.erase(parked)) {
    const InitialRank peer = parked->first.second;
    if (!group.has(peer) || peer == group.rank()) continue;
    group.arrive(peer, std::move(parked->second), PeerState::kPresent);
  }
}

void ConnectionManager::remove(GroupConnections& group) {
  groups_.erase(group.id_);
  if (outgoing_.remove_if([&](const Outgoing& each) { return &each.group == &group; }) > 0) wake();
  try {
    closed_.insert(closed_in_order_.emplace_back(group.id_));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is forgotten early
  }
  if (closed_in_order_.size() <= kMaxRemembered) return;
  closed_.erase(closed_in_order_.front());
  closed_in_order_.pop_front();
}

void ConnectionManager::dial(GroupConnections& group, InitialRank peer, Purpose purpose,
                             TimePoint start) {
  const Request request{.purpose = purpose, .rank = group.rank(), .group = group.id_};
  const bool shares = purpose == Purpose::kLink && group.shares_memory(peer);
  outgoing_.emplace_back(group, peer, request, shares ? shm_segment_bytes(group.size()) : 0, start);
  wake();
}

void ConnectionManager::cancel_link(const GroupConnections& group, InitialRank peer) {
  outgoing_.remove_if([&](const Outgoing& each) {
    if (&each.group != &group || each.peer != peer || !each.dial.wants_link()) return false;
    if (each.dial.under_way()) wake();  // A socket stays open for as long as it is polled.
    return true;
  });
}

void ConnectionManager::wake() const { eventfd_write(wakeup_.get(), 1); }

void ConnectionManager::run() {
  std::vector<pollfd> events;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const TimePoint now = Clock::now();
    TimePoint until = now + kAcceptPause;
    try {
      std::set<int> ready;
      for (const pollfd& event : std::exchange(events, {})) {
        if (event.revents != 0) ready.insert(event.fd);
      }
      serve_ready(ready, now);
      until = arm(events, now);
    } catch (const std::exception&) {
      // Memory has run out. Clients that are dropped will connect again.
      incoming_.clear();
      events.clear();
    }
    lock.unlock();
    sleep_on(events, until);
    lock.lock();
  }
}

void ConnectionManager::serve_ready(const std::set<int>& ready, TimePoint now) {
  eventfd_t count = 0;
  if (ready.contains(wakeup_.get())) eventfd_read(wakeup_.get(), &count);
  while (!incoming_.empty() && now >= incoming_.front().due) incoming_.pop_front();
  for (auto incoming = incoming_.begin(); incoming != incoming_.end();) {
    incoming = ready.contains(incoming->handshake.socket().get()) ? advance(incoming)
                                                                  : std::next(incoming);
  }
  if (ready.contains(unix_listener_.get())) accept_from(unix_listener_, now);
  for (const Descriptor& listener : tcp_listeners_) {
    if (ready.contains(listener.get())) accept_from(listener, now);
  }
  restore_spare();
  advance_dials(ready, now);
}

// Adds what the thread waits for to `events`, and returns when it must wake up in any case.
TimePoint ConnectionManager::arm(std::vector<pollfd>& events, TimePoint now) {
  events.push_back({wakeup_.get(), POLLIN, 0});
  TimePoint until = incoming_.empty() ? kNever : incoming_.front().due;
  if (now < accept_paused_until_) {
    until = std::min(until, accept_paused_until_);
  } else {
    for (const Descriptor& listener : tcp_listeners_) events.push_back({listener.get(), POLLIN, 0});
    events.push_back({unix_listener_.get(), POLLIN, 0});
  }
  for (Incoming& incoming : incoming_) events.push_back(incoming.handshake.awaited());
  const std::set<DialSlot> busy = busy_slots();
  for (Outgoing& each : outgoing_) {
    each.dial.arm(events);
    const bool queued = !each.dial.under_way() && busy.contains(each.slot());
    if (!queued) until = std::min(until, each.dial.due());
  }
  return until;
}

std::set<ConnectionManager::DialSlot> ConnectionManager::busy_slots() const {
  std::set<DialSlot> busy;
  for (const Outgoing& each : outgoing_) {
    if (each.dial.under_way()) busy.insert(each.slot());
  }
  return busy;
}

void ConnectionManager::advance_dials(const std::set<int>& ready, TimePoint now) {
  std::set<DialSlot> busy = busy_slots();
  outgoing_.remove_if([&](Outgoing& each) {
    Dial& dial = each.dial;
    std::vector<pollfd> awaited;
    dial.arm(awaited);
    const auto is_ready = [&](const pollfd& event) { return ready.contains(event.fd); };
    if (now < dial.due() && std::ranges::none_of(awaited, is_ready)) return false;
    if (!dial.under_way() && busy.contains(each.slot())) return false;
    const bool over = conclude(each, dial.advance(key_, now), now);
    if (over || !dial.under_way()) {
      busy.erase(each.slot());
    } else {
      busy.insert(each.slot());
    }
    return over;
  });
}

// Tells the group how a dial has ended. Returns false if the dial goes on.
bool ConnectionManager::conclude(Outgoing& outgoing, Dial::State state, TimePoint now) {
  if (state == Dial::State::kPending) return false;
  auto& [group, peer, dial] = outgoing;
  const PeerState peer_state = peer_state_after(dial, state);
  group.slot(peer).peer_state = peer_state;
  if (!dial.wants_link()) {
    group.slot(peer).probing = false;
    return true;
  }
  if (state != Dial::State::kAnswered) {
    group.fail(peer, dial.error());
    return true;
  }
  switch (dial.answer()) {
    case Answer::kPresent:
    case Answer::kParked:
      group.arrive(peer, dial.take_descriptors(), peer_state);
      break;
    case Answer::kAbsent:
    case Answer::kCrossed:
      dial.postpone(now);
      return false;
    case Answer::kClosed:
      group.fail(peer, "it has closed the group");
      break;
    case Answer::kRefused:
      group.fail(peer, "the connection broke as it was made");
      break;
    case Answer::kNoMemory:
      group.fail(peer, "it got no usable shared memory");
      break;
    case Answer::kNoDescriptors:
      group.fail(peer, "it has run out of descriptors (see ulimit -n there)");
  }
  return true;
}

void ConnectionManager::accept_from(const Descriptor& listener, TimePoint now) {
  for (size_t count = 0; count < kMaxStrangers; ++count) {
    auto no_fork = hold_off_fork();
    restore_spare();
    const auto accept = [&] {
      return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    };
    int fd = accept();
    const int shortage = fd < 0 && (errno == EMFILE || errno == ENFILE) ? errno : 0;
    if (shortage != 0 && spare_) {
      spare_.reset();
      fd = accept();
    }
    if (fd < 0) {
      if (errno != EAGAIN && errno != ECONNABORTED) accept_paused_until_ = now + kAcceptPause;
      return restore_spare();
    }
    Descriptor socket(fd);
    no_fork.unlock();
    const bool local = &listener == &unix_listener_;
    incoming_.push_back(
        {Handshake(key_, name_, local, std::move(socket)), now + kClientTime, shortage});
    advance(std::prev(incoming_.end()));
    if (incoming_.size() > kMaxStrangers + expected_clients_) incoming_.pop_front();
  }
}

void ConnectionManager::restore_spare() {
  try {
    if (!spare_) spare_.emplace(Descriptor::duplicate(wakeup_.get()));
  } catch (const SystemError&) {  // NOLINT(bugprone-empty-catch): there is still none to spare
  }
}

// Removes the client from the list once it is dealt with, and returns the next one.
ConnectionManager::IncomingList::iterator ConnectionManager::advance(
    IncomingList::iterator incoming) {
  // A connection that waits for its link's others sends nothing, so if it is readable, it was
  // closed.
  if (incoming->handshake.state() == Handshake::State::kDone) return incoming_.erase(incoming);
  try {
    const Handshake::State state = incoming->handshake.advance();
    if (state == Handshake::State::kUnderWay) return std::next(incoming);
    if (state == Handshake::State::kDone && !serve(*incoming)) return std::next(incoming);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the client sees the end
  }
  return incoming_.erase(incoming);
}

// Returns false if the request cannot be answered yet.
bool ConnectionManager::serve(Incoming& incoming) {
  Handshake& handshake = incoming.handshake;
  switch (handshake.request().purpose) {
    case Purpose::kLink:
      return serve_link(incoming);
    case Purpose::kProbe:
      handshake.reply(answer_probe(handshake.request().group));
      break;
    case Purpose::kChannel:
      keep_channel(incoming);
      break;
    case Purpose::kStatus:
    case Purpose::kStacks:
      report(handshake);
  }
  return true;
}

// Returns false if it is one connection of a TCP link, and must wait for the others.
bool ConnectionManager::serve_link(Incoming& incoming) {
  Handshake& handshake = incoming.handshake;
  const Request& request = handshake.request();
  if (incoming.shortage != 0 || handshake.lost_memory()) {
    return refuse_link(handshake, incoming.shortage != 0 ? incoming.shortage : EMFILE), true;
  }
  if (!handshake.local()) return gather_connections(handshake);
  std::optional<Descriptor>& memory = handshake.memory();
  const Answer answer = memory && is_sealed(*memory) ? answer_link(request) : Answer::kNoMemory;
  if (handshake.reply(answer) && memory) {
    LinkDescriptors descriptors{true, {}};
    descriptors.all.push_back(std::move(handshake.socket()));
    descriptors.all.push_back(std::move(*memory));
    keep_link(request, answer, std::move(descriptors));
  }
  return true;
}

bool ConnectionManager::gather_connections(Handshake& handshake) {
  const Request request = handshake.request();
  if (request.count % kLaneCount != 0 || request.count > kMaxStreams * kLaneCount ||
      request.index >= request.count) {
    return true;
  }
  const auto is_of_link = [&](const Incoming& incoming) {
    const Request& other = incoming.handshake.request();
    return incoming.handshake.state() == Handshake::State::kDone && other.group == request.group &&
           other.rank == request.rank && other.attempt == request.attempt &&
           other.count == request.count;
  };
  std::vector<Handshake*> all(request.count);
  for (Incoming& each : incoming_) {
    if (is_of_link(each)) all[each.handshake.request().index] = &each.handshake;
  }
  if (std::ranges::count(all, nullptr) > 0) return false;
  const Answer answer = answer_link(request);
  if (std::ranges::all_of(all, [&](Handshake* each) { return each->reply(answer); })) {
    LinkDescriptors descriptors{false, {}};
    for (Handshake* each : all) descriptors.all.push_back(std::move(each->socket()));
    keep_link(request, answer, std::move(descriptors));
  }
  incoming_.remove_if(
      [&](const Incoming& each) { return &each.handshake != &handshake && is_of_link(each); });
  return true;
}

// Fails a link for lack of descriptors, so that both ends learn why.
void ConnectionManager::refuse_link(Handshake& handshake, int shortage) {
  const Request& request = handshake.request();
  const Answer answer = answer_link(request);
  // For a group that is not made yet, the client tries again.
  const Answer otherwise = answer == Answer::kParked ? Answer::kAbsent : answer;
  handshake.reply(answer == Answer::kPresent ? Answer::kNoDescriptors : otherwise);
  if (answer != Answer::kPresent) return;
  GroupConnections& group = *groups_.at(request.group);
  cancel_link(group, request.rank);
  group.fail(request.rank, SystemError(shortage, "accepting its connection").what());
}

Answer ConnectionManager::answer_probe(const GroupId& id) const {
  if (groups_.contains(id)) return Answer::kPresent;
  return closed_.contains(id) ? Answer::kClosed : Answer::kAbsent;
}

Answer ConnectionManager::answer_link(const Request& request) const {
  const InitialRank peer = request.rank;
  const Answer known = answer_probe(request.group);
  // A rendezvous takes a link as proof that the peer has got that far, so the root's never parks.
  const bool may_park = request.group != kRootGroup && parked_.size() < kMaxParked;
  if (known == Answer::kAbsent && parked_.contains({request.group, peer})) {
    return Answer::kRefused;
  }
  if (known == Answer::kAbsent && may_park) return Answer::kParked;
  if (known != Answer::kPresent) return known;
  const GroupConnections& group = *groups_.at(request.group);
  const Stage stage = group.has(peer) ? group.stage(peer) : Stage::kOver;
  if (stage == Stage::kSealed) return Answer::kClosed;
  if (stage != Stage::kDormant && stage != Stage::kOpening) return Answer::kRefused;
  const bool dialling = std::ranges::any_of(outgoing_, [&](const Outgoing& each) {
    return &each.group == &group && each.peer == peer && each.dial.wants_link() &&
           each.dial.under_way();
  });
  return dialling && group.rank() > peer ? Answer::kCrossed : Answer::kPresent;
}

void ConnectionManager::keep_link(const Request& request, Answer answer,
                                  LinkDescriptors descriptors) {
  if (answer == Answer::kParked) {
    parked_.emplace(std::pair(request.group, request.rank), std::move(descriptors));
  } else if (answer == Answer::kPresent) {
    GroupConnections& group = *groups_.at(request.group);
    cancel_link(group, request.rank);
    group.arrive(request.rank, std::move(descriptors), PeerState::kPresent);
  }
}

void ConnectionManager::keep_channel(Incoming& incoming) {
  if (!channel_event_ || channels_.size() >= static_cast<size_t>(kMaxRanks)) return;
  if (incoming.shortage != 0) {
    channel_shortage_ = incoming.shortage;
  } else if (incoming.handshake.reply(Answer::kPresent)) {
    channels_.emplace_back(std::move(incoming.handshake.socket()));
  } else {
    return;
  }
  eventfd_write(channel_event_->get(), 1);
}

// The report gets a thread of its own, as a group may be slow to give its state, and the client
// slow to read it.
void ConnectionManager::report(Handshake& handshake) {
  if (reporters_.use_count() > kMaxReporters || !handshake.reply(Answer::kPresent)) return;
  std::vector<StatusSource> sources;
  if (handshake.request().purpose == Purpose::kStacks) {
    sources.push_back(stacks_);
  } else {
    for (const auto& [id, group] : groups_) sources.push_back(group->status_);
  }
  std::erase(sources, nullptr);
  const auto channel = std::make_shared<Channel>(std::move(handshake.socket()));
  start_thread("pgsdk-status", [channel, sources, counted = reporters_] {
    send_status(*channel, sources);
  }).detach();
}

}  // namespace pgsdk
