#include "torch/tensors/storage_pins.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <mutex>

namespace pgsdk {
namespace {

// Each pending operation takes it twice, briefly. A mutex would cost twice as many atomics.
class SpinLock {
 public:
  // Acquire and release: the orders of any lock.
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) sched_yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

struct Pinned {
  size_t count = 0;
  c10::StorageImpl* unresizable = nullptr;  // Set if it was resizable before.
  c10::DeleterFnPtr postponed = nullptr;
};

// A pin is the address of a storage, or else the context that its memory's deleter gets.
struct Pins {
  SpinLock mutex;
  ska::flat_hash_map<Pin, Pinned> pinned;
  const c10::DeleterFnPtr default_deleter = c10::GetDefaultCPUAllocator()->raw_deleter();
};

Pins& pins();

// torch insists on an allocator here, though `share_memory_` leaves a storage resizable with none.
void make_resizable(c10::StorageImpl& storage) {
  c10::Allocator* const allocator = storage.allocator();
  if (allocator == nullptr) storage.set_allocator(c10::GetDefaultCPUAllocator());
  storage.set_resizable(true);
  storage.set_allocator(allocator);
}

// The operations stay in the parent.
void unpin_all_in_child() {
  for (const auto& [pin, pinned] : pins().pinned) {
    if (pinned.unresizable != nullptr) make_resizable(*pinned.unresizable);
  }
  pins().pinned.clear();
  pins().mutex.unlock();
}

Pins& pins() {
  // It is never destroyed, as tensors may be freed after the static destructors.
  static Pins& all = []() -> Pins& {
    pthread_atfork([] { pins().mutex.lock(); }, [] { pins().mutex.unlock(); }, unpin_all_in_child);
    return *new Pins;
  }();
  return all;
}

// This replaces the default deleter for good, as swapping that back could race with a resize.
void free_default_memory(void* context) { free_once_unpinned(context, pins().default_deleter); }

}  // namespace

Pin pin_memory(const c10::Storage& storage, bool deleter_waits) {
  Pins& all = pins();
  c10::DataPtr& memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  std::unique_lock lock(all.mutex);
  if (!deleter_waits && memory.get_deleter() != free_default_memory &&
      !memory.compare_exchange_deleter(all.default_deleter, free_default_memory)) {
    lock.unlock();
    return pin_storage(storage);
  }
  ++all.pinned[memory.get_context()].count;
  return memory.get_context();
}

Pin pin_storage(const c10::Storage& storage) {
  c10::StorageImpl* const impl = storage.unsafeGetStorageImpl();
  const std::scoped_lock lock(pins().mutex);
  Pinned& pinned = pins().pinned[impl];
  ++pinned.count;
  if (impl->resizable()) {
    impl->set_resizable(false);
    pinned.unresizable = impl;
  }
  return impl;
}

// NOLINTNEXTLINE(bugprone-exception-escape): nothing here can fail
bool unpin(Pin pin) noexcept {
  Pins& all = pins();
  std::unique_lock lock(all.mutex);
  const auto entry = all.pinned.find(pin);
  if (entry == all.pinned.end()) return false;  // This is a forked child.
  const Pinned pinned = entry->second;
  if (--entry->second.count > 0) return pinned.postponed != nullptr;
  all.pinned.erase(entry);
  if (pinned.unresizable != nullptr) make_resizable(*pinned.unresizable);
  lock.unlock();
  if (pinned.postponed != nullptr) pinned.postponed(const_cast<void*>(pin));
  return pinned.postponed != nullptr;
}

void free_once_unpinned(void* context, c10::DeleterFnPtr deleter) {
  std::unique_lock lock(pins().mutex);
  if (const auto entry = pins().pinned.find(context); entry != pins().pinned.end()) {
    entry->second.postponed = deleter;
    return;
  }
  lock.unlock();
  deleter(context);
}

}  // namespace pgsdk
