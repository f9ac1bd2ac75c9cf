#include "core/line.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "core/failure.h"

namespace pgsdk {
namespace {

constexpr Duration kProbePause = std::chrono::milliseconds(5);

}  // namespace

Line::Line(std::shared_ptr<Switchboard> board, const GroupId& id, std::vector<int> seats)
    : board_(std::move(board)),
      id_(id),
      seats_(std::move(seats)),
      rank_(static_cast<int>(std::ranges::find(seats_, board_->own_seat_) - seats_.begin())),
      doorbell_(make_eventfd()),
      slots_(seats_.size()) {
  if (rank_ == size()) refuse("this rank is not among the group's members.");
  slots_[rank_].stage = Stage::kOver;
  const std::scoped_lock lock(board_->mutex_);
  board_->add(*this);
}

Line::~Line() {
  if (board_->generation_ != fork_generation()) return;
  const std::scoped_lock lock(board_->mutex_);
  board_->remove(*this);
}

void Line::open(int peer, TimePoint start) {
  const std::scoped_lock lock(board_->mutex_);
  if (stage(peer) != Stage::kDormant) return;
  if (start != kNever) board_->dial(*this, peer, Request::Purpose::kLink, start);
  slots_[peer].stage = Stage::kOpening;
}

Wires Line::take(int peer) {
  const std::scoped_lock lock(board_->mutex_);
  Slot& slot = slots_[peer];
  if (!slot.wires) refuse("the link has not arrived.");
  Wires wires = std::move(*slot.wires);
  slot.wires.reset();
  slot.stage = Stage::kOver;
  return wires;
}

bool Line::seal(int peer) {
  const std::scoped_lock lock(board_->mutex_);
  if (stage(peer) == Stage::kDormant) slots_[peer].stage = Stage::kSealed;
  return stage(peer) == Stage::kSealed;
}

void Line::give_up(int peer) {
  if (board_->generation_ != fork_generation()) return;
  const std::scoped_lock lock(board_->mutex_);
  if (stage(peer) == Stage::kOpening) board_->cancel_link(*this, peer);
  if (stage(peer) != Stage::kSealed) slots_[peer].stage = Stage::kOver;
  slots_[peer].wires.reset();
}

std::string Line::trouble(int peer) const {
  const std::scoped_lock lock(board_->mutex_);
  return slots_[peer].trouble;
}

void Line::probe(int peer) {
  const std::scoped_lock lock(board_->mutex_);
  Slot& slot = slots_[peer];
  if (slot.probing || gone(peer)) return;
  const TimePoint start = std::max(Clock::now(), slot.next_probe);
  board_->dial(*this, peer, Request::Purpose::kProbe, start);
  slot.next_probe = start + kProbePause;
  slot.probing = true;
}

void Line::hush() {
  if (!rung_) return;
  const std::scoped_lock lock(board_->mutex_);
  eventfd_t count = 0;
  eventfd_read(doorbell(), &count);
  rung_ = false;
}

void Line::set_status(std::function<std::string()> status) {
  const std::scoped_lock lock(board_->mutex_);
  status_ = std::move(status);
}

void Line::arrive(int peer, Wires wires, Standing standing) {
  slots_[peer].wires.emplace(std::move(wires));
  slots_[peer].standing = standing;
  slots_[peer].stage = Stage::kArrived;
  ring();
}

void Line::fail(int peer, std::string trouble) {
  slots_[peer].trouble = std::move(trouble);
  slots_[peer].stage = Stage::kFailed;
  ring();
}

void Line::ring() {
  if (!rung_.exchange(true)) eventfd_write(doorbell(), 1);
}

}  // namespace pgsdk
