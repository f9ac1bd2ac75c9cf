#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

namespace pgsdk {

using FuturePointer = c10::intrusive_ptr<c10::ivalue::Future>;

// Completes once all of `parts` have, with the first one's error or else with all their tensors.
// On a device, it orders streams after each of them. torch's `collectAll` does neither.
FuturePointer after_all(std::vector<FuturePointer> parts);

}  // namespace pgsdk
