#include "torch/backends/job.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>

#include "torch/backends/compose.h"
#include "torch/backends/staging.h"

namespace pgsdk::backends {
namespace {

// Waiting for an event could not be cut short if the group failed, so it is polled.
constexpr std::chrono::microseconds kEventInterval(50);

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

void Promise::keep(const SharedFailure& failure) {
  if (kept.exchange(true)) return;
  if (failure) return future->setError(std::make_exception_ptr(*failure));
  const c10::OptionalStreamGuard guard(stream);  // the future records its event there
  future->markCompleted(c10::IValue(results));
}

Header::Header(const Transfer& transfer) : bytes(transfer.array.bytes) {
  const Array plain(nullptr, transfer.array.dtype, squeezed(transfer.array.shape));
  plain.describe().copy(words.data(), words.size() - 1);
}

Job::Job(Call from, Duration timeout)
    : call(std::move(from)),
      results(call.outputs()),
      device(call.device()),
      timeout(timeout),
      deadline(Clock::now() + timeout) {}

void Job::pin() {
  // `tensor.data = ...` would otherwise change what a pending job works on.
  for (auto& [outputs, inputs] : call.parts) {
    for (TensorVector* side : {&outputs, &inputs}) {
      for (at::Tensor& tensor : *side) {
        tensor = tensor.variable_data();
        if (tensor.numel() == 0) continue;
        pins_.push_back(nullptr);  // first, so that no pin is lost
        pins_.back() = pin_storage(tensor.storage());
      }
    }
  }
  if (has_streams(device)) called_.emplace(device.type()).record(current_stream(device));
}

void Job::unpin() {
  for (const Pin pin : std::exchange(pins_, {})) pgsdk::unpin(pin);
}

std::string Job::describe() const {
  if (call.is_transfer()) return outline->describe();
  return "operation " + std::to_string(static_cast<const Collective&>(*outline).sequence) + ": " +
         outline->describe();
}

void Job::block_current_stream() const {
  if (launched_) launched_->block(current_stream(device));
}

void Job::launch(Carrier& carrier, std::optional<c10::Stream> stream) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::OptionalStreamGuard guard(stream);
  if (stream && called_) called_->block(*stream);
  const Staging staging(call, carrier.place.rank, carrier.place.size, true, deadline);
  staging.copy_in();
  for (const Step& step : staging.steps()) perform(carrier, step);
  staging.copy_out();
  if (stream) launched_.emplace(device.type()).record(*stream);
}

void Job::run_on_host(Carrier& carrier, std::optional<c10::Stream> stream,
                      const std::function<void()>& succeed) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::OptionalStreamGuard guard(stream);
  while (!done && called_ && !called_->query()) std::this_thread::sleep_for(kEventInterval);
  const Staging staging(call, carrier.place.rank, carrier.place.size, false, deadline);
  std::unique_lock lock(touching);
  if (done) return;
  staging.copy_in();
  if (stream) stream->synchronize();
  lock.unlock();
  for (const Step& step : staging.steps()) perform(carrier, step);
  lock.lock();
  if (done) return;
  staging.copy_out();
  if (stream) stream->synchronize();
  succeed();
}

}  // namespace pgsdk::backends
