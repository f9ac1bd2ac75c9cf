#include "torch/work/futures.h"

#include <atomic>

#include "torch/util/device.h"

namespace pgsdk {
namespace {

using c10::ivalue::Future;

void complete_with(Future& all, const std::vector<FuturePointer>& parts) {
  const DeviceScope scope(all.devices().empty() ? c10::Device(c10::kCPU) : all.devices()[0]);
  std::vector<at::Tensor> tensors;
  std::vector<Future::WeakStorage> storages;
  for (const FuturePointer& part : parts) {
    if (part->hasError()) return all.setError(part->exception_ptr());
    part->wait();  // This orders the current stream, where `all` records its event.
    const c10::IValue& value = part->constValue();
    if (value.isTensorList()) std::ranges::move(value.toTensorVector(), back_inserter(tensors));
    std::ranges::copy(part->storages(), back_inserter(storages));
  }
  all.markCompleted(c10::IValue(tensors), std::move(storages));
}

}  // namespace

FuturePointer after_all(std::vector<FuturePointer> parts) {
  std::vector<c10::Device> devices;
  for (const FuturePointer& part : parts)
    std::ranges::copy(part->devices(), back_inserter(devices));
  FuturePointer all = c10::make_intrusive<Future>(c10::ListType::ofTensors(), devices);
  if (parts.empty()) complete_with(*all, parts);

  struct Joined {
    std::vector<FuturePointer> parts;
    std::atomic<size_t> completed = 0;
  };
  const auto joined = std::make_shared<Joined>();
  joined->parts = std::move(parts);
  for (const FuturePointer& part : joined->parts) {
    part->addCallback([all, joined](Future& /*part*/) {
      if (++joined->completed == joined->parts.size()) complete_with(*all, joined->parts);
    });
  }
  return all;
}

}  // namespace pgsdk
