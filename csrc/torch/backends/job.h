#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>

#include <atomic>
#include <mutex>

#include "torch/backends/carrier.h"
#include "torch/util/storage_pins.h"

namespace pgsdk::backends {

// A job's future, which may outlive it. Thread-safe.
struct Promise {
  // Only the first call does anything.
  void keep(const SharedFailure& failure);

  c10::intrusive_ptr<c10::ivalue::Future> future;
  TensorVector results;
  std::optional<c10::Stream> stream;  // that the results are queued on, if they are not there yet
  std::atomic<bool> kept = false;
};

// What goes ahead of a send, over the group's own connections. It brings matching by tag, recv
// from any rank and the check between ranks to backends that have none of them.
struct Header {
  static constexpr std::string_view kName = "tensor header";

  explicit Header(const Transfer& transfer);

  uint64_t ticket = 0;  // which the receiver sends back, through the backend, to ask for the data
  uint64_t bytes;
  std::array<char, 240> words{};  // dtype and shape
};

// A call, from its submission until its backend is done with it.
class Job {
 public:
  Job(Call call, Duration timeout);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { unpin(); }

  std::string describe() const;
  // Fixes the memory that it works on, and its place in the caller's stream. Once validated.
  void pin();
  // Lets the program resize the tensors again. It may be repeated.
  void unpin();
  // These two only once it is launched.
  bool device_has_finished() const { return !launched_ || launched_->query(); }
  // Makes the calling thread's current stream wait for what was launched.
  void block_current_stream() const;

  // Queues the whole job on `stream`, behind what the caller's stream held at the call.
  void launch(Carrier& carrier, std::optional<c10::Stream> stream);
  // Runs it in host memory. `succeed` is called under `touching`, unless the job has ended by then.
  void run_on_host(Carrier& carrier, std::optional<c10::Stream> stream,
                   const std::function<void()>& succeed);

  Call call;
  const TensorVector results;
  const at::Device device;
  const Duration timeout;
  const TimePoint deadline;

  // Set once, as it is submitted.
  std::shared_ptr<Operation> outline;  // the call, as the native backend would take it
  std::shared_ptr<Operation> check;    // between ranks; null if there is none
  at::Tensor header;
  std::string backend;

  // Held while the call's tensors are copied, and to end the job. Never with the GIL.
  std::mutex touching;
  // These change under the dispatcher's lock. A launched job is ready before it is done.
  std::atomic<bool> ready = false;
  std::atomic<bool> done = false;
  SharedFailure failure;
  bool queued = false;                  // a recv, once its header has come
  std::atomic<bool> asked_for = false;  // a send, once its ticket has come back
  int source = -1;
  std::shared_ptr<Carrier> carrier;  // once launched
  std::optional<c10::Stream> stream;
  std::shared_ptr<Promise> promise;
  int watcher = -1;
  std::shared_ptr<Hazards::Use> use;  // until it is ready

 private:
  std::vector<Pin> pins_;
  std::optional<c10::Event> called_;
  std::optional<c10::Event> launched_;
};

inline bool has_streams(at::Device device) { return !device.is_cpu() && !device.is_meta(); }

}  // namespace pgsdk::backends
