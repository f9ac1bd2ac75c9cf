#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/bootstrap/connection_manager.h"
#include "core/runtime/communicator.h"

namespace pgsdk {

// A group from the moment its members are known: it opens the links to this rank's partners, and
// makes the communicator and the subgroups. Not thread-safe.
class GroupBootstrap {
 public:
  // The root group, of all the `size` members that the manager was given.
  GroupBootstrap(const std::shared_ptr<ConnectionManager>& manager, int size);

  // A subgroup of these ranks of the root group. It connects to no peer until it is started.
  GroupBootstrap derive(const GroupId& id, std::vector<int> root_ranks) const;

  // The partners that have no link yet, each with its error if it has failed. Only before `start`.
  std::vector<std::pair<int, std::string>> missing();
  // Readable once `missing` has news.
  int event_fd() const { return connections().event_fd(); }

  // It may be called again only if it failed for lack of a thread or a descriptor.
  std::shared_ptr<Communicator> start(Roster roster, Cores cores, Liveness liveness);
  // Peers learn that the group has closed once the communicator, if any, has closed too.
  void close() { connections_.reset(); }

 private:
  GroupBootstrap(const std::shared_ptr<ConnectionManager>& manager, const GroupId& id,
                 std::vector<int> root_ranks);
  void connect_to_partners(TimePoint patience) const;
  GroupConnections& connections() const;

  std::shared_ptr<GroupConnections> connections_;
  Topology topology_;
  std::vector<int> partners_;
};

}  // namespace pgsdk
