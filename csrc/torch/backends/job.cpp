#include "torch/backends/job.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include <thread>

#include "torch/backends/compose.h"
#include "torch/backends/staging.h"
#include "torch/tensors/tensors.h"

namespace pgsdk::backends {
namespace {

// Waiting for an event could not be cut short if the group failed, so it is polled.
constexpr std::chrono::microseconds kEventInterval(50);

}  // namespace

void Promise::fulfill(const SharedFailure& failure) {
  if (fulfilled.exchange(true)) return;
  const DeviceScope scope(device);  // The future makes it current for its callbacks.
  if (failure) return future->setError(std::make_exception_ptr(*failure));
  const c10::OptionalStreamGuard guard(stream);  // The future records its event there.
  future->markCompleted(c10::IValue(results), storages);
}

SendHeader::SendHeader(const Transfer& transfer) : bytes(transfer.array.bytes) {
  const Array plain(nullptr, transfer.array.dtype, squeezed(transfer.array.shape));
  plain.describe().copy(layout.data(), layout.size() - 1);
}

Job::Job(const Call& from, Duration timeout)
    : call(from), timeout(timeout), deadline(Clock::now() + timeout) {
  for (const auto& [outputs, inputs] : from.parts()) {
    tensors_.insert(tensors_.end(), outputs.begin(), outputs.end());
    tensors_.insert(tensors_.end(), inputs.begin(), inputs.end());
  }
  for (const at::Tensor& tensor : tensors_) {
    if (!tensor.defined()) refuse("a tensor is undefined.");
    device = tensors_[0].device();
    if (tensor.device() != device) refuse_two_devices(device, tensor.device());
  }
  at::TensorList rest = tensors_;
  for (const auto& [outputs, inputs] : from.parts()) {
    parts_.push_back({rest.slice(0, outputs.size()), rest.slice(outputs.size(), inputs.size())});
    rest = rest.slice(outputs.size() + inputs.size());
  }
  call.first = parts_[0];
  call.fused = parts_;
  if (from.splits) {
    output_splits_.assign(from.splits->output.begin(), from.splits->output.end());
    input_splits_.assign(from.splits->input.begin(), from.splits->input.end());
    call.splits = {output_splits_, input_splits_};
  }
  if (from.options.factor != nullptr) call.options.factor = &(factor_ = *from.options.factor);
}

std::shared_ptr<Promise> Job::make_promise() {
  auto made = std::make_shared<Promise>();
  for (const Call::Part& part : parts_) {
    made->results.insert(made->results.end(), part.outputs.begin(), part.outputs.end());
  }
  std::vector<c10::Device> devices;
  if (has_streams(device)) {
    devices.push_back(device);
    for (const at::Tensor& tensor : made->results.empty() ? tensors_ : made->results) {
      if (tensor.has_storage()) made->storages.push_back(tensor.storage().getWeakStorageImpl());
    }
  }
  made->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  made->device = device;
  promise = made;
  return made;
}

void Job::pin() {
  pins_.reserve(tensors_.size());
  for (at::Tensor& tensor : tensors_) {
    // `tensor.data = ...` would otherwise change what a pending job works on.
    tensor = tensor.variable_data();
    if (tensor.numel() > 0) pins_.push_back(pin_storage(tensor.storage()));
  }
  if (has_streams(device)) called_.emplace(current_stream(device));
}

void Job::unpin() {
  for (const Pin pin : std::exchange(pins_, {})) pgsdk::unpin(pin);
}

void Job::release() {
  TensorVector dropped;
  const std::scoped_lock lock(touching);
  dropped.swap(tensors_);
}

std::string Job::describe() const {
  if (is_transfer()) return operation->describe();
  return "operation " + std::to_string(static_cast<const Collective&>(*operation).sequence) + ": " +
         operation->describe();
}

void Job::block_current_stream() const {
  if (launched_) launched_->block(current_stream(device));
}

void Job::launch(std::span<const JobPointer> jobs, Adapter& adapter,
                 std::optional<c10::Stream> stream) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::OptionalStreamGuard guard(stream);
  const Membership membership = adapter.membership;
  std::vector<Staging> stagings;
  std::vector<Step> steps;
  for (const JobPointer& job : jobs) {
    if (stream && job->called_) job->called_->block(*stream);
    stagings.emplace_back(job->call, membership.rank, membership.size, true, job->deadline)
        .copy_in();
    for (const Step& step : stagings.back().steps()) {
      steps.push_back(step);
      if (job->grouping == Grouping::kBatch) steps.back().peer = job->peer;
    }
  }
  if (jobs[0]->grouping == Grouping::kNone || !adapter.run_together(steps)) {
    for (const Step& step : steps) perform(adapter, step);
  }
  for (Staging& staging : stagings) staging.copy_out();
  if (!stream) return;
  for (const JobPointer& job : jobs) job->launched_.emplace(*stream);
}

void Job::run_on_host(Adapter& adapter, std::optional<c10::Stream> stream,
                      const std::function<void()>& succeed) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::OptionalStreamGuard guard(stream);
  while (!done && called_ && !called_->has_passed()) std::this_thread::sleep_for(kEventInterval);
  Staging staging(call, adapter.membership.rank, adapter.membership.size, false, deadline);
  std::unique_lock lock(touching);
  if (done) return;
  staging.copy_in();
  if (stream) stream->synchronize();
  lock.unlock();
  for (const Step& step : staging.steps()) perform(adapter, step);
  lock.lock();
  if (done) return;
  staging.copy_out();
  if (stream) stream->synchronize();
  succeed();
  lock.unlock();
  release();
}

}  // namespace pgsdk::backends
