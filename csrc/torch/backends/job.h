#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>

#include <atomic>
#include <mutex>

#include "torch/backends/adapter.h"
#include "torch/tensors/storage_pins.h"

namespace pgsdk::backends {

// A job's future, which may outlive the job. Thread-safe.
struct Promise {
  // Only the first call does anything.
  void fulfill(const SharedFailure& failure);

  c10::intrusive_ptr<c10::ivalue::Future> future;
  TensorVector results;
  std::optional<c10::Stream> stream;  // Set if the results are still queued on it.
  std::atomic<bool> fulfilled = false;
};

// The header that announces a send, over the group's own links, so that the receiver can match and
// check it. This gives tags, a recv from any rank and the check between ranks to every backend.
struct SendHeader {
  static constexpr std::string_view kName = "tensor header";

  explicit SendHeader(const Transfer& transfer);

  uint64_t id = 0;  // The receiver sends this back through the backend, to ask for the data.
  uint64_t bytes;
  std::array<char, 240> layout{};  // The dtype and the shape, as text.
};

// A call on another backend, from its submission until that backend is done with it.
class Job {
 public:
  // Refuses tensors on several devices.
  Job(const Call& call, Duration timeout);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { unpin(); }

  CallKind kind() const { return call.signature.kind; }
  bool is_transfer() const { return call.signature.is_transfer(); }
  std::string describe() const;
  // Once the call is validated: fixes the memory that it works on, and its place in the caller's
  // stream.
  void pin();
  // Lets the program resize the tensors again. It may be repeated.
  void unpin();

  // Queues the whole job on `stream`, behind what the caller's stream held at the call.
  void launch(Adapter& adapter, std::optional<c10::Stream> stream);
  // These two are for a job that has been launched.
  bool device_has_finished() const { return !launched_ || launched_->query(); }
  void block_current_stream() const;
  // Runs the job in host memory. Unless it has ended meanwhile, `succeed` is then called with
  // `touching` held.
  void run_on_host(Adapter& adapter, std::optional<c10::Stream> stream,
                   const std::function<void()>& succeed);

  Call call;  // It refers to copies that the job owns.
  TensorVector results;
  at::Device device = at::kCPU;
  const Duration timeout;
  const TimePoint deadline;

  // These are set once, as the job is submitted.
  std::shared_ptr<Operation> operation;  // The call as the core sees it, which moves no data.
  std::shared_ptr<Operation> check;      // The check between ranks. Null if there is none.
  at::Tensor header;                     // The `SendHeader` of a checked send or recv.
  std::string backend;

  // This is held while the call's tensors are copied, and to end the job. Never hold the GIL too.
  std::mutex touching;
  // The rest changes under the lock of the `JobTable`. A launched job is ready before it is done.
  std::atomic<bool> ready = false;
  std::atomic<bool> done = false;
  SharedFailure failure;
  bool queued = false;                  // Set on a recv once its header has come.
  std::atomic<bool> asked_for = false;  // Set on a send once its id has come back.
  int peer = -1;                        // That of a recv from any rank is set by its header.
  std::shared_ptr<Adapter> adapter;     // Set once it is launched.
  std::optional<c10::Stream> stream;
  std::shared_ptr<Promise> promise;
  int watcher = -1;
  std::shared_ptr<Hazards::Use> use;  // Held until it is ready.

 private:
  TensorVector tensors_;
  std::vector<Call::Part> parts_;
  std::vector<int64_t> output_splits_;
  std::vector<int64_t> input_splits_;
  at::Tensor factor_;
  std::vector<Pin> pins_;
  std::optional<c10::Event> called_;
  std::optional<c10::Event> launched_;
};

using JobPointer = std::shared_ptr<Job>;

inline bool has_streams(at::Device device) { return !device.is_cpu() && !device.is_meta(); }

}  // namespace pgsdk::backends
