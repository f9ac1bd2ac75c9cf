#include "core/tests/wiring.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <mutex>
#include <thread>

#include "core/common/limits.h"
#include "core/transport/shm/shm_transport.h"
#include "core/transport/tcp/tcp_transport.h"

// The thread sanitizer knows memory by its address, and would see no race between two mappings of
// one file. So the linker sends mmap here, and both ends of a link get the same mapping.
namespace {

struct Mapped {
  void* address = nullptr;
  int users = 0;
};
std::mutex mappings_mutex;
std::map<ino_t, Mapped> mappings;
thread_local pgsdk::test::SeparateCores* separate_cores = nullptr;

}  // namespace

extern "C" {

void* __real_mmap(void* address, size_t bytes, int protection, int flags, int fd, off_t offset);
int __real_munmap(void* address, size_t bytes);

void* __wrap_mmap(void* address, size_t bytes, int protection, int flags, int fd,
                  off_t offset) try {
  struct stat file{};
  if (fstat(fd, &file) < 0) return __real_mmap(address, bytes, protection, flags, fd, offset);
  const std::scoped_lock lock(mappings_mutex);
  Mapped& mapped = mappings[file.st_ino];
  if (mapped.users++ == 0) {
    mapped.address = __real_mmap(address, bytes, protection, flags, fd, offset);
  }
  return mapped.address;
} catch (const std::bad_alloc&) {
  errno = ENOMEM;
  return MAP_FAILED;
}

int __wrap_munmap(void* address, size_t bytes) {
  const std::scoped_lock lock(mappings_mutex);
  for (auto& [file, mapped] : mappings) {
    if (mapped.address != address) continue;
    if (--mapped.users > 0) return 0;
    mappings.erase(ino_t{file});
    break;
  }
  return __real_munmap(address, bytes);
}

// These two are for SeparateCores.
int __real_sched_getcpu();
ssize_t __real_process_vm_readv(pid_t, const iovec*, size_t, const iovec*, size_t, size_t);

int __wrap_sched_getcpu() {
  return separate_cores != nullptr ? ++separate_cores->last_core : __real_sched_getcpu();
}

ssize_t __wrap_process_vm_readv(pid_t process, const iovec* to, size_t to_count, const iovec* from,
                                size_t from_count, size_t flags) {
  if (separate_cores != nullptr) separate_cores->fetched += to[to_count - 1].iov_len;
  return __real_process_vm_readv(process, to, to_count, from, from_count, flags);
}
}

namespace pgsdk::test {

SeparateCores::SeparateCores() { separate_cores = this; }
SeparateCores::~SeparateCores() { separate_cores = nullptr; }

std::array<Descriptor, 2> socket_pair(bool small_buffers) {
  int fds[2];
  checked(socketpair(AF_UNIX, SOCK_STREAM, 0, fds), "making a socket pair");
  const int least = 1;
  for (const int fd : fds) {
    if (small_buffers) checked(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &least, sizeof(least)), "");
  }
  return {Descriptor(fds[0]), Descriptor(fds[1])};
}

Descriptor memory_file(size_t bytes) {
  Descriptor file(checked(memfd_create("test", 0), "making a memory file"));
  checked(ftruncate(file.get(), bytes), "sizing a memory file");
  return file;
}

std::array<std::unique_ptr<Link>, 2> link_pair(Medium transport, int rank, int peer,
                                               int nominal_size, bool small_buffers, int streams) {
  if (transport == Medium::kShm) {
    auto [near, far] = socket_pair(small_buffers);
    const Descriptor memory = memory_file(shm_segment_bytes(nominal_size));
    return {std::make_unique<Link>(
                make_shm_transport(peer, true, nominal_size, std::move(near), memory.get())),
            std::make_unique<Link>(
                make_shm_transport(rank, false, nominal_size, std::move(far), memory.get()))};
  }
  std::vector<Descriptor> ends[2];
  for (size_t index = 0; index < streams * kLaneCount; ++index) {
    auto [near, far] = socket_pair(small_buffers);
    ends[0].push_back(std::move(near));
    ends[1].push_back(std::move(far));
  }
  return {std::make_unique<Link>(make_tcp_transport(peer, nominal_size, std::move(ends[0]))),
          std::make_unique<Link>(make_tcp_transport(rank, nominal_size, std::move(ends[1])))};
}

std::vector<Links> mesh_of(Medium transport, int size, int nominal_size, int streams) {
  std::vector<Links> mesh(size);
  for (int rank = 0; rank < size; ++rank) {
    mesh[rank].resize(size);
    for (int peer = 0; peer < rank; ++peer) {
      auto [near, far] = link_pair(transport, rank, peer, nominal_size, false, streams);
      mesh[rank][peer] = std::move(near);
      mesh[peer][rank] = std::move(far);
    }
  }
  return mesh;
}

std::vector<Links> random_mesh(Random& random, int size) {
  std::vector<Links> mesh(size);
  for (int rank = 0; rank < size; ++rank) {
    mesh[rank].resize(size);
    for (int peer = 0; peer < rank; ++peer) {
      const Medium transport = random.pick({Medium::kShm, Medium::kTcp});
      const int nominal_size = random.pick({size, 128, kMaxRanks});
      auto [near, far] =
          link_pair(transport, rank, peer, nominal_size, !random.one_in(3), random.pick({1, 1, 3}));
      mesh[rank][peer] = std::move(near);
      mesh[peer][rank] = std::move(far);
    }
  }
  return mesh;
}

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::exception_ptr> errors(count);
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] {
      try {
        body(index);
      } catch (const std::exception& error) {
        // Shown now, as the other threads may wait for this one until the time limit.
        std::printf("thread %d: %s\n", index, error.what());
        errors[index] = std::current_exception();
      }
    });
  }
  threads.clear();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace pgsdk::test

namespace {

std::atomic<int> allocations_until_last_failure = 0;
std::atomic<int> failures_in_a_row = 0;
thread_local bool under_test = false;

bool must_fail() {
  if (allocations_until_last_failure <= 0) return false;
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  if (!under_test && !std::string_view(name.data()).starts_with("pgsdk-")) return false;
  const int left = allocations_until_last_failure--;
  return left > 0 && left <= failures_in_a_row;
}

}  // namespace

pgsdk::test::FailingAllocations::FailingAllocations(int skipped, int count) {
  failures_in_a_row = count;
  allocations_until_last_failure = skipped + count;
}

pgsdk::test::FailingAllocations::~FailingAllocations() { allocations_until_last_failure = 0; }

bool pgsdk::test::FailingAllocations::survived(const std::function<void()>& call) {
  bool returned = false;
  under_test = true;
  try {
    call();
    returned = true;
  } catch (const std::bad_alloc&) {
  } catch (const pgsdk::Failure&) {
  }
  under_test = false;
  return returned;
}

// The linker's names for `operator new` and `operator new[]`.
extern "C" void* __real__Znwm(size_t bytes);
extern "C" void* __real__Znam(size_t bytes);
extern "C" void* __wrap__Znwm(size_t bytes) {
  return must_fail() ? throw std::bad_alloc() : __real__Znwm(bytes);
}
extern "C" void* __wrap__Znam(size_t bytes) {
  return must_fail() ? throw std::bad_alloc() : __real__Znam(bytes);
}
