#include "torch/util/profiling.h"

#include <string>
#include <unordered_map>

#include "core/common/text.h"

namespace pgsdk {

void ProfilerSpan::begin(at::StepCallbacks callbacks, const Summary& summary) {
  record_ = std::make_unique<at::RecordFunction>(std::move(callbacks));
  std::unordered_map<std::string, c10::IValue> details;
  if (record_->needsInputs() && !summary.dtype.empty()) {
    details = {{"tensor", std::string(summary.dtype) + format_shape(summary.shape)},
               {"bytes", static_cast<int64_t>(summary.bytes)}};
  }
  const std::string name = std::string("pgsdk::") + summary.name;
  record_->before(std::string_view(name), c10::ArrayRef<const c10::IValue>(), &details);
}

}  // namespace pgsdk
