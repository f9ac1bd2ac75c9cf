#pragma once

#include "torch/backends/adapter.h"

namespace pgsdk::backends {

// The backend has neither an operation nor a way to compose it. Nothing was sent.
struct Unsupported : std::exception {};

// Runs the step on the backend, or else composes it from the backend's send and recv. Composed
// reductions give the very bits that the native backend does on one host.
void perform(Adapter& adapter, const Step& step);

}  // namespace pgsdk::backends
