#pragma once

#include <ATen/record_function.h>

#include <memory>

#include "core/protocol/operation.h"

namespace pgsdk {

// Shows a call, or a wait, in torch.profiler for as long as this lives.
//
// It never spans an operation from call to end, as that may outlast the profile, whose events
// torch has freed by then.
class ProfilerSpan {
 public:
  // An operation that is about to be submitted, or null for a wait.
  explicit ProfilerSpan(const Operation* operation) {
    if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) {
      begin(std::move(*callbacks), operation != nullptr ? operation->summary() : Summary("wait"));
    }
  }

 private:
  void begin(at::StepCallbacks callbacks, const Summary& summary);

  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace pgsdk
