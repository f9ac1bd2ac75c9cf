#pragma once

#include <atomic>
#include <mutex>

#include "torch/backends/adapter.h"
#include "torch/tensors/storage_pins.h"
#include "torch/work/futures.h"

namespace pgsdk::backends {

// A job's results and its future. They belong to the job's Work, so that the job itself keeps no
// tensor alive that the program has dropped. Thread-safe.
struct Promise {
  // Only the first call does anything.
  void fulfill(const SharedFailure& failure);

  FuturePointer future;
  TensorVector results;
  // The future orders streams only on the devices of these, so a send lists its input.
  std::vector<c10::ivalue::Future::WeakStorage> storages;
  at::Device device = at::kCPU;
  std::optional<c10::Stream> stream;  // Set if the results are still queued on it.
  std::atomic<bool> watched = false;  // Whether its future was taken before the job was ready.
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

class Job;
using JobPointer = std::shared_ptr<Job>;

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
  // Call this once, before `pin`.
  std::shared_ptr<Promise> make_promise();
  // Once the call is validated: fixes the memory that it works on, and its place in the caller's
  // stream.
  void pin();
  // Lets the program resize the tensors again. It may be repeated.
  void unpin();
  // Drops the tensors of a job that is ready and has not failed. The device must be done with them,
  // or the stream of the call must wait for it. It may be repeated.
  void release();
  bool was_called_on_current_stream() const {
    return !called_ || called_->stream() == current_stream(device);
  }

  // Queues a job, or a group of transfers, on `stream`, behind what their callers' streams held.
  static void launch(std::span<const JobPointer> jobs, Adapter& adapter,
                     std::optional<c10::Stream> stream);
  // These two are for a job that has been launched.
  bool device_has_finished() const { return !launched_ || launched_->has_passed(); }
  void block_current_stream() const;
  // Runs the job in host memory. Unless it has ended meanwhile, `succeed` is then called with
  // `touching` held.
  void run_on_host(Adapter& adapter, std::optional<c10::Stream> stream,
                   const std::function<void()>& succeed);

  Call call;  // It refers to copies that the job owns, until `release`.
  at::Device device = at::kCPU;
  const Duration timeout;
  const TimePoint deadline;

  // These are set once, as the job is submitted.
  std::shared_ptr<Operation> operation;  // The call as the core sees it, which moves no data.
  std::shared_ptr<Operation> check;      // The check between ranks. Null if there is none.
  at::Tensor header;                     // The `SendHeader` of a checked send or recv.
  std::string backend;
  std::weak_ptr<Promise> promise;
  // How a transfer goes to NCCL: in a group with those to the same peer, or with its whole batch.
  enum class Grouping : uint8_t { kNone, kByPeer, kBatch };
  Grouping grouping = Grouping::kNone;
  std::vector<JobPointer> companions;  // The rest of the group that this job leads.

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
  std::shared_ptr<Promise> watched;     // The promise, while its future waits for the job.
  int watcher = -1;
  std::shared_ptr<Hazards::Use> use;  // Held until it is ready.

 private:
  TensorVector tensors_;
  std::vector<Call::Part> parts_;
  std::vector<int64_t> output_splits_;
  std::vector<int64_t> input_splits_;
  at::Tensor factor_;
  std::vector<Pin> pins_;
  std::optional<StreamEvent> called_;
  std::optional<StreamEvent> launched_;
};

}  // namespace pgsdk::backends
