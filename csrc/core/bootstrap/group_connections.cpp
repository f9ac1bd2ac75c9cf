#include "core/bootstrap/group_connections.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "core/common/failure.h"

namespace pgsdk {
namespace {

constexpr Duration kProbePause = std::chrono::milliseconds(5);

}  // namespace

GroupConnections::GroupConnections(std::shared_ptr<ConnectionManager> board, const GroupId& id,
                                   std::vector<int> seats)
    : board_(std::move(board)),
      id_(id),
      seats_(std::move(seats)),
      rank_(
          static_cast<InitialRank>(std::ranges::find(seats_, board_->own_seat_) - seats_.begin())),
      doorbell_(make_eventfd()),
      slots_(seats_.size()) {
  if (!has(rank_)) refuse("this rank is not among the group's members.");
  slot(rank_).stage = Stage::kOver;
  const std::scoped_lock lock(board_->mutex_);
  board_->add(*this);
}

GroupConnections::~GroupConnections() {
  if (board_->generation_ != fork_generation()) return;
  const std::scoped_lock lock(board_->mutex_);
  board_->remove(*this);
}

void GroupConnections::open(InitialRank peer, TimePoint start) {
  const std::scoped_lock lock(board_->mutex_);
  if (stage(peer) != Stage::kDormant) return;
  if (start != kNever) board_->dial(*this, peer, Request::Purpose::kLink, start);
  slot(peer).stage = Stage::kOpening;
}

Wires GroupConnections::take(InitialRank peer) {
  const std::scoped_lock lock(board_->mutex_);
  Slot& slot = this->slot(peer);
  if (!slot.wires) refuse("the link has not arrived.");
  Wires wires = std::move(*slot.wires);
  slot.wires.reset();
  slot.stage = Stage::kOver;
  return wires;
}

bool GroupConnections::seal(InitialRank peer) {
  const std::scoped_lock lock(board_->mutex_);
  if (stage(peer) == Stage::kDormant) slot(peer).stage = Stage::kSealed;
  return stage(peer) == Stage::kSealed;
}

void GroupConnections::give_up(InitialRank peer) {
  if (board_->generation_ != fork_generation()) return;
  const std::scoped_lock lock(board_->mutex_);
  if (stage(peer) == Stage::kOpening) board_->cancel_link(*this, peer);
  if (stage(peer) != Stage::kSealed) slot(peer).stage = Stage::kOver;
  slot(peer).wires.reset();
}

std::string GroupConnections::trouble(InitialRank peer) const {
  const std::scoped_lock lock(board_->mutex_);
  return slots_[index_of(peer)].trouble;
}

void GroupConnections::probe(InitialRank peer) {
  const std::scoped_lock lock(board_->mutex_);
  Slot& slot = this->slot(peer);
  if (slot.probing || gone(peer)) return;
  const TimePoint start = std::max(Clock::now(), slot.next_probe);
  board_->dial(*this, peer, Request::Purpose::kProbe, start);
  slot.next_probe = start + kProbePause;
  slot.probing = true;
}

void GroupConnections::hush() {
  if (!rung_) return;
  const std::scoped_lock lock(board_->mutex_);
  eventfd_t count = 0;
  eventfd_read(doorbell(), &count);
  rung_ = false;
}

void GroupConnections::set_status(std::function<std::string()> status) {
  const std::scoped_lock lock(board_->mutex_);
  status_ = std::move(status);
}

void GroupConnections::arrive(InitialRank peer, Wires wires, Standing standing) {
  slot(peer).wires.emplace(std::move(wires));
  slot(peer).standing = standing;
  slot(peer).stage = Stage::kArrived;
  ring();
}

void GroupConnections::fail(InitialRank peer, std::string trouble) {
  slot(peer).trouble = std::move(trouble);
  slot(peer).stage = Stage::kFailed;
  ring();
}

void GroupConnections::ring() {
  if (!rung_.exchange(true)) eventfd_write(doorbell(), 1);
}

}  // namespace pgsdk
