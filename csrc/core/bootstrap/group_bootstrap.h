#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/bootstrap/group_connections.h"
#include "core/engine/communicator.h"

namespace pgsdk {

// A group from the moment its members are known: it opens the links to this rank's partners, and
// makes the communicator and the subgroups. Not thread-safe.
class GroupBootstrap {
 public:
  // The root group, of all the board's `size` contacts.
  GroupBootstrap(const std::shared_ptr<ConnectionManager>& board, int size);

  // A subgroup of the root's ranks in `seats`. It calls no peer until it is started.
  GroupBootstrap derive(const GroupId& id, std::vector<int> seats) const;

  // Before `start`: the partners that have no link yet, each with why it never will, if so.
  std::vector<std::pair<int, std::string>> missing();
  // Readable once `missing` has news.
  int doorbell() const { return line().doorbell(); }

  // Only once, unless it failed for want of a thread or a descriptor.
  std::shared_ptr<Communicator> start(std::string name, bool crowded, Liveness liveness);
  // The line ends once the communicator, if one was started, has closed too.
  void close() { line_.reset(); }

 private:
  GroupBootstrap(const std::shared_ptr<ConnectionManager>& board, const GroupId& id,
                 std::vector<int> seats);
  void call_partners(TimePoint patience) const;
  GroupConnections& line() const;

  std::shared_ptr<GroupConnections> line_;
  std::vector<int> hosts_;
  std::vector<int> partners_;
};

}  // namespace pgsdk
