#include "core/bootstrap/connection_manager.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "core/common/failure.h"

namespace pgsdk {
namespace {

constexpr Duration kProbePause = std::chrono::milliseconds(5);

}  // namespace

GroupConnections::GroupConnections(std::shared_ptr<ConnectionManager> manager, const GroupId& id,
                                   std::vector<int> root_ranks)
    : manager_(std::move(manager)),
      id_(id),
      root_ranks_(std::move(root_ranks)),
      rank_(static_cast<InitialRank>(std::ranges::find(root_ranks_, manager_->own_rank_) -
                                     root_ranks_.begin())),
      event_(make_eventfd()),
      slots_(root_ranks_.size()) {
  if (!has(rank_)) refuse("this rank is not among the group's members.");
  slot(rank_).stage = Stage::kOver;
  const std::scoped_lock lock(manager_->mutex_);
  manager_->add(*this);
}

GroupConnections::~GroupConnections() {
  if (manager_->forked()) return;
  const std::scoped_lock lock(manager_->mutex_);
  manager_->remove(*this);
}

void GroupConnections::open(InitialRank peer, TimePoint start) {
  const std::scoped_lock lock(manager_->mutex_);
  if (stage(peer) != Stage::kDormant) return;
  if (start != kNever) manager_->dial(*this, peer, Purpose::kLink, start);
  slot(peer).stage = Stage::kOpening;
}

LinkDescriptors GroupConnections::take(InitialRank peer) {
  const std::scoped_lock lock(manager_->mutex_);
  Slot& slot = this->slot(peer);
  if (!slot.descriptors) refuse("the link has not arrived.");
  LinkDescriptors descriptors = std::move(*slot.descriptors);
  slot.descriptors.reset();
  slot.stage = Stage::kOver;
  return descriptors;
}

bool GroupConnections::seal(InitialRank peer) {
  const std::scoped_lock lock(manager_->mutex_);
  if (stage(peer) == Stage::kDormant) slot(peer).stage = Stage::kSealed;
  return stage(peer) == Stage::kSealed;
}

void GroupConnections::give_up(InitialRank peer) {
  if (manager_->forked()) return;
  const std::scoped_lock lock(manager_->mutex_);
  if (stage(peer) == Stage::kOpening) manager_->cancel_link(*this, peer);
  if (stage(peer) != Stage::kSealed) slot(peer).stage = Stage::kOver;
  slot(peer).descriptors.reset();
}

std::string GroupConnections::error(InitialRank peer) const {
  const std::scoped_lock lock(manager_->mutex_);
  return slots_[index_of(peer)].error;
}

void GroupConnections::probe(InitialRank peer) {
  const std::scoped_lock lock(manager_->mutex_);
  Slot& slot = this->slot(peer);
  if (slot.probing || gone(peer)) return;
  const TimePoint start = std::max(Clock::now(), slot.next_probe);
  manager_->dial(*this, peer, Purpose::kProbe, start);
  slot.next_probe = start + kProbePause;
  slot.probing = true;
}

void GroupConnections::clear_event() {
  if (!signalled_) return;
  const std::scoped_lock lock(manager_->mutex_);
  eventfd_t count = 0;
  eventfd_read(event_fd(), &count);
  signalled_ = false;
}

void GroupConnections::set_status(std::function<std::string()> status) {
  const std::scoped_lock lock(manager_->mutex_);
  status_ = std::move(status);
}

void GroupConnections::arrive(InitialRank peer, LinkDescriptors descriptors, PeerState peer_state) {
  slot(peer).descriptors.emplace(std::move(descriptors));
  slot(peer).peer_state = peer_state;
  slot(peer).stage = Stage::kArrived;
  signal_event();
}

void GroupConnections::fail(InitialRank peer, std::string error) {
  slot(peer).error = std::move(error);
  slot(peer).stage = Stage::kFailed;
  signal_event();
}

void GroupConnections::signal_event() {
  if (!signalled_.exchange(true)) eventfd_write(event_fd(), 1);
}

}  // namespace pgsdk
