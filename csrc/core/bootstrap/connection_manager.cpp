#include "core/bootstrap/connection_manager.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/bootstrap/group_connections.h"
#include "core/common/thread.h"
#include "core/memory/sealed_file.h"
#include "core/trace/status_report.h"
#include "core/transport/shm/shm_link.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;
using Purpose = Request::Purpose;
using Stage = GroupConnections::Stage;
using Standing = GroupConnections::Standing;

// Callers that have not proved themselves, beyond those that the members need.
constexpr size_t kMaxStrangers = 16;
constexpr Duration kVisitTime = 10s;
// With no descriptor left, a listener stays readable.
constexpr Duration kAcceptPause = 20ms;
constexpr int kMaxReporters = 4;

Standing standing_after(const Dial& dial, Dial::State state) {
  if (state == Dial::State::kNoListener) return Standing::kNoListener;
  if (state != Dial::State::kAnswered) return Standing::kUnknown;
  if (dial.answer() == Answer::kClosed) return Standing::kClosed;
  const bool absent = dial.answer() == Answer::kParked || dial.answer() == Answer::kAbsent;
  return absent ? Standing::kAbsent : Standing::kPresent;
}

}  // namespace

ConnectionManager::Outgoing::Outgoing(GroupConnections& line, InitialRank peer, Request request,
                                      size_t memory_bytes, TimePoint start)
    : line(line), peer(peer), dial(line.contact(peer), request, memory_bytes, start) {}

std::shared_ptr<ConnectionManager> ConnectionManager::create(Descriptor tcp_listener,
                                                             Descriptor unix_listener,
                                                             std::string key,
                                                             std::vector<Contact> contacts,
                                                             int own_seat) {
  // A forked child has neither the thread nor the descriptors, and must touch nothing.
  return {new ConnectionManager(std::move(tcp_listener), std::move(unix_listener), std::move(key),
                                std::move(contacts), own_seat),
          [](const ConnectionManager* board) {
            if (board->generation_ == fork_generation()) delete board;
          }};
}

ConnectionManager::ConnectionManager(Descriptor tcp_listener, Descriptor unix_listener,
                                     std::string key, std::vector<Contact> contacts, int own_seat)
    : tcp_listener_(std::move(tcp_listener)),
      unix_listener_(std::move(unix_listener)),
      wakeup_(make_eventfd()),
      key_(std::move(key)),
      contacts_(std::move(contacts)),
      own_seat_(own_seat),
      spare_(Descriptor::duplicate(wakeup_.get())) {}

ConnectionManager::~ConnectionManager() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake();
  if (thread_.joinable()) thread_.join();
}

void ConnectionManager::add(GroupConnections& line) {
  if (!thread_.joinable()) thread_ = start_thread("pgsdk-links", [this] { run(); });
  if (closed_.contains(line.id_) || !lines_.emplace(line.id_, &line).second) {
    refuse("this group has been made before.");
  }
  auto parked = parked_.lower_bound({line.id_, {}});
  for (; parked != parked_.end() && parked->first.first == line.id_;
       parked = parked_.erase(parked)) {
    const InitialRank peer = parked->first.second;
    if (!line.has(peer) || peer == line.rank()) continue;
    line.arrive(peer, std::move(parked->second), Standing::kPresent);
  }
}

void ConnectionManager::remove(GroupConnections& line) {
  lines_.erase(line.id_);
  if (dials_.remove_if([&](const Outgoing& each) { return &each.line == &line; }) > 0) wake();
  try {
    closed_.insert(closed_in_order_.emplace_back(line.id_));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is forgotten early
  }
  if (closed_in_order_.size() <= kMaxRemembered) return;
  closed_.erase(closed_in_order_.front());
  closed_in_order_.pop_front();
}

void ConnectionManager::dial(GroupConnections& line, InitialRank peer, Purpose purpose,
                             TimePoint start) {
  const Request request{.purpose = purpose, .rank = line.rank(), .group = line.id_};
  const bool shares = purpose == Purpose::kLink && line.shares_memory(peer);
  dials_.emplace_back(line, peer, request, shares ? shm_segment_bytes(line.size()) : 0, start);
  wake();
}

void ConnectionManager::cancel_link(const GroupConnections& line, InitialRank peer) {
  dials_.remove_if([&](const Outgoing& each) {
    if (&each.line != &line || each.peer != peer || !each.dial.wants_link()) return false;
    if (each.dial.under_way()) wake();  // a socket stays open for as long as it is polled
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
      // Memory has run out. Callers that are dropped call again.
      visitors_.clear();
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
  while (!visitors_.empty() && now >= visitors_.front().due) visitors_.pop_front();
  for (auto visitor = visitors_.begin(); visitor != visitors_.end();) {
    visitor = ready.contains(visitor->call.socket().get()) ? attend(visitor) : std::next(visitor);
  }
  for (const Descriptor* listener : {&unix_listener_, &tcp_listener_}) {
    if (ready.contains(listener->get())) accept_from(*listener, now);
  }
  restore_spare();
  advance_dials(ready, now);
}

// Lists what to sleep on, and says until when.
TimePoint ConnectionManager::arm(std::vector<pollfd>& events, TimePoint now) {
  events.push_back({wakeup_.get(), POLLIN, 0});
  TimePoint until = visitors_.empty() ? kNever : visitors_.front().due;
  if (now < deaf_until_) {
    until = std::min(until, deaf_until_);
  } else {
    events.push_back({tcp_listener_.get(), POLLIN, 0});
    events.push_back({unix_listener_.get(), POLLIN, 0});
  }
  for (Visitor& visitor : visitors_) events.push_back({visitor.call.socket().get(), POLLIN, 0});
  const std::set<Turn> taken = turns_taken();
  for (Outgoing& each : dials_) {
    each.dial.arm(events);
    const bool queued = !each.dial.under_way() && taken.contains(each.turn());
    if (!queued) until = std::min(until, each.dial.due());
  }
  return until;
}

std::set<ConnectionManager::Turn> ConnectionManager::turns_taken() const {
  std::set<Turn> taken;
  for (const Outgoing& each : dials_) {
    if (each.dial.under_way()) taken.insert(each.turn());
  }
  return taken;
}

void ConnectionManager::advance_dials(const std::set<int>& ready, TimePoint now) {
  std::set<Turn> taken = turns_taken();
  dials_.remove_if([&](Outgoing& each) {
    Dial& dial = each.dial;
    std::vector<pollfd> awaited;
    dial.arm(awaited);
    const auto is_ready = [&](const pollfd& event) { return ready.contains(event.fd); };
    if (now < dial.due() && std::ranges::none_of(awaited, is_ready)) return false;
    if (!dial.under_way() && taken.contains(each.turn())) return false;
    const bool over = conclude(each, dial.advance(key_, now), now);
    if (over || !dial.under_way()) {
      taken.erase(each.turn());
    } else {
      taken.insert(each.turn());
    }
    return over;
  });
}

// Tells the line how a dial has ended. False if it goes on.
bool ConnectionManager::conclude(Outgoing& outgoing, Dial::State state, TimePoint now) {
  if (state == Dial::State::kPending) return false;
  auto& [line, peer, dial] = outgoing;
  const Standing standing = standing_after(dial, state);
  line.slot(peer).standing = standing;
  if (!dial.wants_link()) {
    line.slot(peer).probing = false;
    return true;
  }
  if (state != Dial::State::kAnswered) {
    line.fail(peer, dial.trouble());
    return true;
  }
  switch (dial.answer()) {
    case Answer::kPresent:
    case Answer::kParked:
      line.arrive(peer, dial.take_wires(), standing);
      break;
    case Answer::kAbsent:
    case Answer::kCrossed:
      dial.postpone(now);
      return false;
    case Answer::kClosed:
      line.fail(peer, "it has closed the group");
      break;
    case Answer::kRefused:
      line.fail(peer, "the connection broke as it was made");
      break;
    case Answer::kNoMemory:
      line.fail(peer, "it got no usable shared memory");
      break;
    case Answer::kNoDescriptors:
      line.fail(peer, "it has run out of descriptors (see ulimit -n there)");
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
      if (errno != EAGAIN && errno != ECONNABORTED) deaf_until_ = now + kAcceptPause;
      return restore_spare();
    }
    Descriptor socket(fd);
    no_fork.unlock();
    const bool local = &listener == &unix_listener_;
    visitors_.push_back({Handshake(key_, contacts_[own_seat_].name, local, std::move(socket)),
                         now + kVisitTime, shortage});
    attend(std::prev(visitors_.end()));
    if (visitors_.size() > kMaxStrangers + ((kLaneCount + 1) * contacts_.size()))
      visitors_.pop_front();
  }
}

void ConnectionManager::restore_spare() {
  try {
    if (!spare_) spare_.emplace(Descriptor::duplicate(wakeup_.get()));
  } catch (const SystemError&) {  // NOLINT(bugprone-empty-catch): there is still none to spare
  }
}

// Takes the visitor off the list once it is dealt with. Returns the next one.
ConnectionManager::Visitors::iterator ConnectionManager::attend(Visitors::iterator visitor) {
  // A lane that waits for its twin is silent, so its caller has hung up.
  if (visitor->call.state() == Handshake::State::kDone) return visitors_.erase(visitor);
  try {
    const Handshake::State state = visitor->call.advance();
    if (state == Handshake::State::kUnderWay) return std::next(visitor);
    if (state == Handshake::State::kDone && !serve(*visitor)) return std::next(visitor);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the caller sees the end
  }
  return visitors_.erase(visitor);
}

// False if it is one lane of a link, and must wait for the other.
bool ConnectionManager::serve(Visitor& visitor) {
  Handshake& call = visitor.call;
  const Request& request = call.request();
  if (request.purpose == Purpose::kStatus) report_status(call);
  if (request.purpose == Purpose::kProbe) call.reply(standing_of(request.group));
  if (request.purpose != Purpose::kLink) return true;
  if (visitor.shortage != 0 || call.lost_memory()) {
    return turn_away(call, visitor.shortage != 0 ? visitor.shortage : EMFILE), true;
  }
  if (!call.local()) return pair_lanes(call);
  std::optional<Descriptor>& memory = call.memory();
  const Answer answer = memory && is_sealed(*memory) ? judge_link(request) : Answer::kNoMemory;
  if (call.reply(answer) && memory) {
    admit(request, answer, {true, std::move(call.socket()), std::move(*memory)});
  }
  return true;
}

bool ConnectionManager::pair_lanes(Handshake& call) {
  const Request& request = call.request();
  const auto waiting = std::ranges::find_if(visitors_, [&](const Visitor& visitor) {
    const Request& other = visitor.call.request();
    return visitor.call.state() == Handshake::State::kDone && other.group == request.group &&
           other.rank == request.rank && other.attempt == request.attempt &&
           other.lane != request.lane;
  });
  if (waiting == visitors_.end()) return false;
  Handshake& first = request.lane == 0 ? call : waiting->call;
  Handshake& second = request.lane == 0 ? waiting->call : call;
  const Answer answer = judge_link(request);
  if (first.reply(answer) && second.reply(answer)) {
    admit(request, answer, {false, std::move(first.socket()), std::move(second.socket())});
  }
  visitors_.erase(waiting);
  return true;
}

// Both ends learn that the link has failed, and why.
void ConnectionManager::turn_away(Handshake& call, int shortage) {
  const Request& request = call.request();
  const Answer answer = judge_link(request);
  // For a group that is not made yet, the caller tries again.
  const Answer otherwise = answer == Answer::kParked ? Answer::kAbsent : answer;
  call.reply(answer == Answer::kPresent ? Answer::kNoDescriptors : otherwise);
  if (answer != Answer::kPresent) return;
  GroupConnections& line = *lines_.at(request.group);
  cancel_link(line, request.rank);
  line.fail(request.rank, SystemError(shortage, "accepting its call").what());
}

Answer ConnectionManager::standing_of(const GroupId& group) const {
  if (lines_.contains(group)) return Answer::kPresent;
  return closed_.contains(group) ? Answer::kClosed : Answer::kAbsent;
}

Answer ConnectionManager::judge_link(const Request& request) const {
  const InitialRank peer = request.rank;
  const Answer standing = standing_of(request.group);
  if (standing == Answer::kAbsent && parked_.contains({request.group, peer})) {
    return Answer::kRefused;
  }
  if (standing == Answer::kAbsent && parked_.size() < kMaxParked) return Answer::kParked;
  if (standing != Answer::kPresent) return standing;
  const GroupConnections& line = *lines_.at(request.group);
  const Stage stage = line.has(peer) ? line.stage(peer) : Stage::kOver;
  if (stage == Stage::kSealed) return Answer::kClosed;
  if (stage != Stage::kDormant && stage != Stage::kOpening) return Answer::kRefused;
  const bool calling = std::ranges::any_of(dials_, [&](const Outgoing& each) {
    return &each.line == &line && each.peer == peer && each.dial.wants_link() &&
           each.dial.under_way();
  });
  return calling && line.rank() > peer ? Answer::kCrossed : Answer::kPresent;
}

void ConnectionManager::admit(const Request& request, Answer answer, Wires wires) {
  if (answer == Answer::kParked) {
    parked_.emplace(std::pair(request.group, request.rank), std::move(wires));
  } else if (answer == Answer::kPresent) {
    GroupConnections& line = *lines_.at(request.group);
    cancel_link(line, request.rank);
    line.arrive(request.rank, std::move(wires), Standing::kPresent);
  }
}

// A group may be slow to tell its state, and the caller slow to read it.
void ConnectionManager::report_status(Handshake& call) {
  if (reporters_.use_count() > kMaxReporters || !call.reply(Answer::kPresent)) return;
  std::vector<std::function<std::string()>> sources;
  for (const auto& [id, line] : lines_) {
    if (line->status_) sources.push_back(line->status_);
  }
  const auto socket = std::make_shared<Descriptor>(std::move(call.socket()));
  start_thread("pgsdk-status", [socket, sources, counted = reporters_] {
    send_status_report(*socket, sources);
  }).detach();
}

}  // namespace pgsdk
