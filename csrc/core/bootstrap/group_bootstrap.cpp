#include "core/bootstrap/group_bootstrap.h"

#include <numeric>

#include "core/bootstrap/lazy_link.h"
#include "core/collectives/topology.h"

namespace pgsdk {
namespace {

// How long the lower rank of a pair waits to be called, so that calls seldom cross. Its own call
// finds out whether the other has died, or is only late.
constexpr Duration kPatience = std::chrono::milliseconds(2);

std::vector<int> all_seats(int size) {
  std::vector<int> seats(size);
  std::iota(seats.begin(), seats.end(), 0);
  return seats;
}

}  // namespace

GroupBootstrap::GroupBootstrap(const std::shared_ptr<ConnectionManager>& board, int size)
    : GroupBootstrap(board, GroupId{}, all_seats(size)) {
  // While the root group forms, the rendezvous watches for deaths.
  call_partners(kNever);
}

GroupBootstrap::GroupBootstrap(const std::shared_ptr<ConnectionManager>& board, const GroupId& id,
                               std::vector<int> seats)
    : line_(std::make_shared<GroupConnections>(board, id, std::move(seats))) {
  for (int rank = 0; rank < line_->size(); ++rank) {
    hosts_.push_back(line_->contact(static_cast<InitialRank>(rank)).host);
  }
  partners_ = Topology(line_->size(), hosts_).partners(index_of(line_->rank()));
}

void GroupBootstrap::call_partners(TimePoint patience) const {
  for (const int partner : partners_) {
    const auto peer = static_cast<InitialRank>(partner);
    line_->open(peer, peer < line_->rank() ? TimePoint() : patience);
  }
}

GroupBootstrap GroupBootstrap::derive(const GroupId& id, std::vector<int> seats) const {
  return {line().board(), id, std::move(seats)};
}

GroupConnections& GroupBootstrap::line() const {
  if (!line_) throw Failure(Cause::kClosed, "the group has been closed.");
  return *line_;
}

std::vector<std::pair<int, std::string>> GroupBootstrap::missing() {
  line().hush();
  std::vector<std::pair<int, std::string>> missing;
  for (const int partner : partners_) {
    const auto peer = static_cast<InitialRank>(partner);
    if (line_->stage(peer) != GroupConnections::Stage::kArrived)
      missing.emplace_back(partner, line_->trouble(peer));
  }
  return missing;
}

std::shared_ptr<Communicator> GroupBootstrap::start(std::string name, bool crowded,
                                                    Liveness liveness) {
  const Place place{index_of(line().rank()), line_->size()};
  // Links that are made and then dropped are gone for good, so the mesh is closed meanwhile.
  const std::shared_ptr<GroupConnections> line = line_;
  const auto make_links = [&] {
    call_partners(Clock::now() + kPatience);
    return make_lazy_links(std::exchange(line_, nullptr), partners_);
  };
  auto communicator =
      Communicator::create(std::move(name), place, make_links, crowded, liveness, hosts_);
  line->set_status([weak = std::weak_ptr(communicator)] {
    const auto alive = weak.lock();
    return alive ? alive->status() : std::string();
  });
  line_ = line;
  return communicator;
}

}  // namespace pgsdk
