// Kernels that turn an input's memory into the values that it stands for. They run on the core's
// threads, and so use none of torch's operators, which may need the GIL.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/protocol/local_work.h"

namespace pgsdk {

// Applies the tensor's conjugate and negative bits, and multiplies it by `factor`. `out` may be the
// source. Refuses a dtype that cannot be so changed.
LocalWork::Kernel resolving_kernel(const at::Tensor& tensor, double factor);

}  // namespace pgsdk
