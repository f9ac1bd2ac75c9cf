// Opens the links of a root group and of all its subgroups, on a thread of its own.
//
// Whichever rank needs a link calls the other. If two calls cross, the higher rank's goes first. A
// link for a group that this rank has not made yet is accepted all the same, and kept for it.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "core/bootstrap/dial.h"

namespace pgsdk {

class GroupConnections;

// Thread-safe. It listens for as long as it has an owner, and each of its lines is one.
class ConnectionManager {
 public:
  // Links that are kept for groups not made yet. Past this, callers try again later.
  static constexpr size_t kMaxParked = 128;
  // Closed groups that are remembered. An older one looks as if it were not made yet.
  static constexpr size_t kMaxRemembered = 4096;

  // `contacts` are the root group's members, and a seat is an index among them. All know `key`.
  static std::shared_ptr<ConnectionManager> create(Descriptor tcp_listener,
                                                   Descriptor unix_listener, std::string key,
                                                   std::vector<Contact> contacts, int own_seat);
  ConnectionManager(const ConnectionManager&) = delete;
  ConnectionManager& operator=(const ConnectionManager&) = delete;

 private:
  friend class GroupConnections;

  struct Visitor {
    Handshake call;
    TimePoint due;
    int shortage = 0;  // the errno, if it was accepted only by giving up the spare descriptor
  };
  // One link and one probe go to a member at a time, so that members never crowd each other out.
  using Turn = std::pair<const Contact*, bool>;
  struct Outgoing {
    Outgoing(GroupConnections& line, InitialRank peer, Request request, size_t memory_bytes,
             TimePoint start);
    Turn turn() const { return {&dial.callee(), dial.wants_link()}; }

    GroupConnections& line;
    InitialRank peer;
    Dial dial;
  };
  using Visitors = std::list<Visitor>;

  ConnectionManager(Descriptor tcp_listener, Descriptor unix_listener, std::string key,
                    std::vector<Contact> contacts, int own_seat);
  ~ConnectionManager();

  // All of these but `run` are called with the lock held.
  void add(GroupConnections& line);
  void remove(GroupConnections& line);
  void dial(GroupConnections& line, InitialRank peer, Request::Purpose purpose, TimePoint start);
  void cancel_link(const GroupConnections& line, InitialRank peer);
  void wake() const;

  void run();
  void serve_ready(const std::set<int>& ready, TimePoint now);
  TimePoint arm(std::vector<pollfd>& events, TimePoint now);
  void accept_from(const Descriptor& listener, TimePoint now);
  void restore_spare();
  Visitors::iterator attend(Visitors::iterator visitor);
  bool serve(Visitor& visitor);
  bool pair_lanes(Handshake& call);
  void turn_away(Handshake& call, int shortage);
  Answer standing_of(const GroupId& group) const;
  Answer judge_link(const Request& request) const;
  void admit(const Request& request, Answer answer, Wires wires);
  void report_status(Handshake& call);
  std::set<Turn> turns_taken() const;
  void advance_dials(const std::set<int>& ready, TimePoint now);
  static bool conclude(Outgoing& outgoing, Dial::State state, TimePoint now);

  const Descriptor tcp_listener_;
  const Descriptor unix_listener_;
  const Descriptor wakeup_;
  const std::string key_;
  const std::vector<Contact> contacts_;
  const int own_seat_;
  const uint32_t generation_ = fork_generation();
  const std::shared_ptr<char> reporters_ = std::make_shared<char>();  // counted by its owners

  std::mutex mutex_;
  std::map<GroupId, GroupConnections*> lines_;
  std::map<std::pair<GroupId, InitialRank>, Wires> parked_;
  std::set<GroupId> closed_;
  std::deque<GroupId> closed_in_order_;
  Visitors visitors_;  // callers that have no answer yet, the oldest first
  std::list<Outgoing> dials_;
  // Given up when no descriptor is left, so that a caller can be accepted and told of that.
  std::optional<Descriptor> spare_;
  TimePoint deaf_until_;
  bool stopping_ = false;
  std::thread thread_;  // starts with the first line
};

}  // namespace pgsdk
