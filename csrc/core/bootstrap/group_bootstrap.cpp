#include "core/bootstrap/group_bootstrap.h"

#include <numeric>

#include "core/bootstrap/lazy_link.h"
#include "core/collectives/topology.h"

namespace pgsdk {
namespace {

// The higher rank of a pair connects at once. The lower one waits this long, so that the two seldom
// cross, and then connects too, which shows whether the other has died or is only late.
constexpr Duration kPatience = std::chrono::milliseconds(2);

std::vector<int> all_ranks(int size) {
  std::vector<int> root_ranks(size);
  std::iota(root_ranks.begin(), root_ranks.end(), 0);
  return root_ranks;
}

Topology topology_of(const GroupConnections& connections) {
  std::vector<int> hosts;
  std::vector<int> numa_nodes;
  for (int rank = 0; rank < connections.size(); ++rank) {
    const Contact& contact = connections.contact(static_cast<InitialRank>(rank));
    hosts.push_back(contact.host);
    numa_nodes.push_back(contact.numa_node);
  }
  return {connections.size(), hosts, numa_nodes};
}

}  // namespace

GroupBootstrap::GroupBootstrap(const std::shared_ptr<ConnectionManager>& manager, int size)
    : GroupBootstrap(manager, kRootGroup, all_ranks(size)) {
  // While the root group forms, the rendezvous watches for deaths.
  connect_to_partners(kNever);
}

GroupBootstrap::GroupBootstrap(const std::shared_ptr<ConnectionManager>& manager, const GroupId& id,
                               std::vector<int> root_ranks)
    : connections_(std::make_shared<GroupConnections>(manager, id, std::move(root_ranks))),
      topology_(topology_of(*connections_)),
      partners_(topology_.partners(index_of(connections_->rank()))) {}

void GroupBootstrap::connect_to_partners(TimePoint patience) const {
  for (const int partner : partners_) {
    const auto peer = static_cast<InitialRank>(partner);
    connections_->open(peer, peer < connections_->rank() ? TimePoint() : patience);
  }
}

GroupBootstrap GroupBootstrap::derive(const GroupId& id, std::vector<int> root_ranks) const {
  return {connections().manager(), id, std::move(root_ranks)};
}

GroupConnections& GroupBootstrap::connections() const {
  if (!connections_) throw Failure(Cause::kClosed, "the group has been closed.");
  return *connections_;
}

std::vector<std::pair<int, std::string>> GroupBootstrap::missing() {
  connections().clear_event();
  std::vector<std::pair<int, std::string>> missing;
  for (const int partner : partners_) {
    const auto peer = static_cast<InitialRank>(partner);
    if (connections_->stage(peer) != GroupConnections::Stage::kArrived)
      missing.emplace_back(partner, connections_->error(peer));
  }
  return missing;
}

std::shared_ptr<Communicator> GroupBootstrap::start(Roster roster, Cores cores, Liveness liveness) {
  const Membership membership{index_of(connections().rank()), connections_->size()};
  // Links that are made and then dropped are gone for good, so a failure after
  // that point must leave this object closed.
  const std::shared_ptr<GroupConnections> kept = connections_;
  const auto make_links = [&] {
    connect_to_partners(Clock::now() + kPatience);
    return make_lazy_links(std::exchange(connections_, nullptr), partners_);
  };
  auto communicator =
      Communicator::create(std::move(roster), membership, make_links, cores, liveness, topology_);
  kept->set_status([weak = std::weak_ptr(communicator)] {
    const auto alive = weak.lock();
    return alive ? alive->status() : std::string();
  });
  connections_ = kept;
  return communicator;
}

}  // namespace pgsdk
