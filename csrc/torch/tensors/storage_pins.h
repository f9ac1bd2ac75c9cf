// Keeps tensors' memory from being freed under pending operations. A reference to the storage is
// not enough, because `resize_` and `share_memory_` swap the memory inside it. Several groups may
// use one storage at once, so the counts belong to the process. Thread-safe.
#pragma once

#include <c10/core/Storage.h>

namespace pgsdk {

// What `unpin` takes. The storage must live until then.
using Pin = const void*;

// If the storage lets go of its memory, that is freed only at the last `unpin`. Memory of an
// allocator that cannot be made to wait is pinned as by `pin_storage`.
// `deleter_waits` says that the memory's deleter goes through `free_once_unpinned` already.
Pin pin_memory(const c10::Storage& storage, bool deleter_waits);
// The storage refuses to be resized.
Pin pin_storage(const c10::Storage& storage);
// Returns true if the storage has released the memory meanwhile.
bool unpin(Pin pin) noexcept;

// For a deleter: calls `deleter(context)`, as soon as that memory is not pinned.
void free_once_unpinned(void* context, c10::DeleterFnPtr deleter);

}  // namespace pgsdk
