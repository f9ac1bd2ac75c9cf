#include "core/common/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>
#include <utility>

namespace pgsdk {
namespace {

// A fork copies the whole process, so this list is the one thing that all groups share.
struct OpenDescriptors {
  std::recursive_mutex mutex;
  std::unordered_set<int> fds;
  uint32_t generation = 0;  // Only a new child writes this, and it has just one thread.
};

OpenDescriptors& open_descriptors();

void drop_in_child() {
  OpenDescriptors& open = open_descriptors();
  for (const int fd : open.fds) close(fd);
  open.fds.clear();
  ++open.generation;
  // The child's thread has a new id, and may not unlock what the parent's locked.
  new (&open.mutex) std::recursive_mutex;
}

OpenDescriptors& open_descriptors() {
  // It is never destroyed, as threads may outlive the static destructors.
  static OpenDescriptors& open = []() -> OpenDescriptors& {
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); }, drop_in_child);
    return *new OpenDescriptors;
  }();
  return open;
}

}  // namespace

uint32_t fork_generation() { return open_descriptors().generation; }

std::unique_lock<std::recursive_mutex> hold_off_fork() {
  return std::unique_lock(open_descriptors().mutex);
}

Descriptor::Descriptor(int fd) : fd_(fd), generation_(fork_generation()) {
  const auto no_fork = hold_off_fork();
  try {
    open_descriptors().fds.insert(fd);
  } catch (const std::bad_alloc&) {
    close(fd);
    throw;
  }
}

Descriptor Descriptor::duplicate(int fd) {
  const auto no_fork = hold_off_fork();
  return Descriptor(checked(fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicating a socket"));
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : fd_(std::exchange(other.fd_, -1)), generation_(other.generation_) {}

Descriptor::~Descriptor() {
  if (fd_ < 0 || generation_ != fork_generation()) return;
  const auto no_fork = hold_off_fork();
  open_descriptors().fds.erase(fd_);
  close(fd_);
}

Descriptor make_eventfd() {
  const auto no_fork = hold_off_fork();
  return Descriptor(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "making an eventfd"));
}

void sleep_on(std::span<pollfd> events, TimePoint until) {
  const auto left = std::chrono::nanoseconds(std::max(until - Clock::now(), Duration())).count();
  const timespec timeout{left / std::nano::den, left % std::nano::den};
  ppoll(events.data(), events.size(), until == kNever ? nullptr : &timeout, nullptr);
}

}  // namespace pgsdk
