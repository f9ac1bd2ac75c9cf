#pragma once

#include "torch/work/work.h"

namespace pgsdk {

// One Work for a send and a recv. It ends when both have, and its result is the recv's.
WorkPointer join_sendrecv(WorkPointer send, WorkPointer recv);

}  // namespace pgsdk
