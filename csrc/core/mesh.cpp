#include "core/mesh.h"

#include <numeric>

#include "core/lazy_link.h"
#include "core/topology.h"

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

// While the root group forms, the rendezvous watches for deaths.
Mesh::Mesh(const std::shared_ptr<Switchboard>& board, int size)
    : Mesh(board, GroupId{}, all_seats(size), kNever) {}

Mesh::Mesh(const std::shared_ptr<Switchboard>& board, const GroupId& id, std::vector<int> seats,
           TimePoint patience)
    : line_(std::make_shared<Line>(board, id, std::move(seats))) {
  for (int rank = 0; rank < line_->size(); ++rank) hosts_.push_back(line_->contact(rank).host);
  partners_ = Topology(line_->size(), hosts_).partners(line_->rank());
  for (const int peer : partners_) line_->open(peer, peer < line_->rank() ? TimePoint() : patience);
}

Mesh Mesh::derive(const GroupId& id, std::vector<int> seats) const {
  return {line().board(), id, std::move(seats), Clock::now() + kPatience};
}

Line& Mesh::line() const {
  if (!line_) throw Failure(Cause::kClosed, "the group has been closed.");
  return *line_;
}

std::vector<std::pair<int, std::string>> Mesh::missing() {
  line().hush();
  std::vector<std::pair<int, std::string>> missing;
  for (const int peer : partners_) {
    if (line_->stage(peer) != Line::Stage::kArrived)
      missing.emplace_back(peer, line_->trouble(peer));
  }
  return missing;
}

std::shared_ptr<Communicator> Mesh::start(std::string name, bool crowded, Liveness liveness) {
  const int rank = line().rank();
  auto communicator = Communicator::create(std::move(name), rank, make_lazy_links(line_, partners_),
                                           crowded, liveness, hosts_);
  line_->set_status([weak = std::weak_ptr(communicator)] {
    const auto alive = weak.lock();
    return alive ? alive->status() : std::string();
  });
  return communicator;
}

}  // namespace pgsdk
