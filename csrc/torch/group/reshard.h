// A reshard's place among its group's operations. Python plans it and moves its data.
#pragma once

#include <utility>

#include "torch/group/session.h"

namespace pgsdk {

// Issues two collectives that move no data, but are ordered with other operations as if they wrote
// `targets` and read `sources`. The first ends once it is the reshard's turn on all ranks. The
// second keeps later operations waiting until its Work is released.
std::pair<WorkPointer, WorkPointer> reserve_for_reshard(Session& session, at::TensorList targets,
                                                        at::TensorList sources, bool atomic,
                                                        Duration timeout);

}  // namespace pgsdk
