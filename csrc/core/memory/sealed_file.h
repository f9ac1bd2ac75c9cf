// The files behind shared memory. They have no name, so nothing is left behind and a small /dev/shm
// does not matter. They are sealed, as a file that shrank would crash whoever has it mapped.
#pragma once

#include <cstddef>

#include "core/common/descriptor.h"

namespace pgsdk {

// `label` shows in /proc. Throws std::system_error.
Descriptor make_sealed_file(const char* label, size_t bytes);
bool is_sealed(const Descriptor& file);

}  // namespace pgsdk
