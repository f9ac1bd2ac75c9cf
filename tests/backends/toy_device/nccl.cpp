// torch's ProcessGroupNCCL for the toy device, with the worst behaviour that the real one may show:
// - A kernel holds up its stream until it is matched. A dead peer goes unnoticed.
// - A device runs these kernels one at a time, in the order of their launch on all communicators.
// - Creating a communicator and shutting it down wait for all ranks, and cannot be interrupted.
// - An abort waits for the kernels of the device's other communicators.
// - torch's watchdog ends the process after an error, here at once.
#include <ATen/ops/empty.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <csignal>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "streams.h"

namespace toy {

using Tensors = std::vector<at::Tensor>;
using Result = c10::intrusive_ptr<c10d::Work>;

// What tests may set, and look at.
std::atomic<bool> dies_while_connecting = false;
std::atomic<int> network_errors = 0;  // Each fails the communicators that exist.
std::atomic<int> open_communicators = 0;
std::atomic<int> unfinished_aborts = 0;
std::atomic<int> watchdogs = 0;

[[noreturn]] void end_process() {
  std::fputs("torch's watchdog ends the process\n", stderr);
  std::_Exit(128 + SIGABRT);
}

// A device's kernels of NCCL's.
struct Lane {
  std::mutex mutex;
  Mark last;
  std::vector<std::string> calls;  // The name of each kernel.
};
Lane* const lanes = new Lane[kMaxDevices];

struct Transfer {
  bool sends;
  int peer;
  at::Tensor memory;
  size_t moved = 0;
  bool done = false;
};

// Its ranks may be processes or threads, and share a mailbox for each direction.
class Communicator {
 public:
  Communicator(c10d::Store& store, const std::string& key, int rank, int size, c10::Device device)
      : rank(rank), size(size), stream(pool_stream(device, false)) {
    if (rank == 0) {
      file_ = memfd_create("toy", MFD_CLOEXEC);
      TORCH_CHECK(ftruncate(file_, sizeof(Shared)) == 0);
      store.set(key, c10::str("/proc/", getpid(), "/fd/", file_));
    } else {
      file_ = open(store.get_to_str(key).c_str(), O_RDWR | O_CLOEXEC);
    }
    void* mapped = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
    TORCH_CHECK(mapped != MAP_FAILED, "remote process exited");
    shared_ = static_cast<Shared*>(mapped);
  }

  void connect() {
    if (dies_while_connecting) {
      while (shared_->arrived < size - 1) std::this_thread::sleep_for(1ms);
      raise(SIGKILL);
    }
    ++shared_->users[stream.device_index()];
    meet(shared_->arrived);
    for (const auto& users : shared_->users) TORCH_CHECK(users < 2, "Duplicate GPU detected");
    ++open_communicators;
  }

  void finalize() { meet(shared_->finalized); }

  void destroy() {
    if (!aborted.exchange(true)) --open_communicators;
  }

  bool has_failed() const { return network_errors > errors_before_; }

  void exchange(std::vector<Transfer> transfers) {
    std::erase_if(transfers, [](const Transfer& each) { return each.memory.numel() == 0; });
    while (!transfers.empty() && !aborted) {
      std::set<std::pair<bool, int>> served;
      for (Transfer& each : transfers) {
        if (served.emplace(each.sends, each.peer).second && !has_failed()) advance(each);
      }
      if (std::erase_if(transfers, [](const Transfer& each) { return each.done; }) == 0) {
        std::this_thread::sleep_for(200us);
      }
    }
  }

  // An undefined tensor is neither sent nor received.
  void alltoall(const Tensors& outputs, const Tensors& inputs) {
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size; ++peer) {
      if (inputs[peer].defined()) transfers.push_back({true, peer, inputs[peer].clone()});
      if (outputs[peer].defined()) transfers.push_back({false, peer, outputs[peer]});
    }
    exchange(transfers);
  }

  void reduce_scatter(const at::Tensor& output, const Tensors& inputs, c10d::ReduceOp op) {
    if (!output.defined()) return alltoall(Tensors(size), inputs);
    const at::Tensor rows = at::empty({size, output.numel()}, output.options());
    alltoall(rows.unbind(), inputs);
    if (op == c10d::ReduceOp::SUM) output.copy_(rows.sum(0));
    if (op == c10d::ReduceOp::AVG) output.copy_(rows.sum(0) / size);
    if (op == c10d::ReduceOp::PRODUCT) output.copy_(rows.prod(0));
    if (op == c10d::ReduceOp::MIN) output.copy_(rows.amin(0));
    if (op == c10d::ReduceOp::MAX) output.copy_(rows.amax(0));
  }

  const int rank;
  const int size;
  const c10::Stream stream;
  std::atomic<bool> aborted = false;

 private:
  struct Mailbox {
    std::atomic<size_t> held;
    size_t total;
    char data[1 << 18];
  };
  struct Shared {
    std::atomic<int> arrived, finalized, users[kMaxDevices];
    Mailbox mailboxes[kMaxDevices][kMaxDevices];
  };

  void meet(std::atomic<int>& count) const {
    for (++count; count < size;) std::this_thread::sleep_for(1ms);
  }

  void advance(Transfer& transfer) {
    char* next = static_cast<char*>(transfer.memory.data_ptr()) + transfer.moved;
    const size_t total = transfer.memory.nbytes();
    if (transfer.sends) {
      Mailbox& box = shared_->mailboxes[rank][transfer.peer];
      if (box.held > 0) return;
      const size_t bytes = std::min(total - transfer.moved, sizeof box.data);
      std::memcpy(box.data, next, bytes);
      box.total = total;
      box.held = bytes;
      transfer.moved += bytes;
      transfer.done = bytes == 0;  // Only now has the receiver taken it all.
    } else {
      Mailbox& box = shared_->mailboxes[transfer.peer][rank];
      if (box.held == 0 || box.total != total) return;
      std::memcpy(next, box.data, box.held);
      transfer.moved += box.held.exchange(0);
      transfer.done = transfer.moved == total;
    }
  }

  const int errors_before_ = network_errors;
  int file_;
  Shared* shared_;
};

using CommunicatorPointer = std::shared_ptr<Communicator>;

class NcclWork final : public c10d::Work {
 public:
  NcclWork(CommunicatorPointer communicator, Tensors stash, bool blocking_wait)
      : communicator_(std::move(communicator)),
        end_(queue_of(communicator_->stream).push()),
        stash_(std::move(stash)),
        blocking_wait_(blocking_wait) {}

  bool isCompleted() override {
    has_context[current_device] = true;
    if (!communicator_->aborted && communicator_->has_failed()) {
      const std::scoped_lock lock(mutex_);
      exception_ = std::make_exception_ptr(std::runtime_error("NCCL error: a network error"));
    }
    return exception() || has_passed(end_);
  }

  void synchronize() override {
    queue_of(stream_on(communicator_->stream.device())).wait_for(end_);
    stash_.clear();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (blocking_wait_ || timeout != kNoTimeout) end_.wait();
    return true;
  }

 private:
  CommunicatorPointer communicator_;
  Mark end_;
  Tensors stash_;
  bool blocking_wait_;
};

class Nccl final : public c10d::Backend {
 public:
  Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size, bool blocking)
      : Backend(rank, size), store_(std::move(store)), blocking_(blocking) {
    if (!blocking_wait_) ++watchdogs;
  }

  ~Nccl() override {
    abort();
    if (!blocking_wait_) --watchdogs;
  }

  const std::string getBackendName() const override { return "nccl"; }
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }

  void eagerConnectSingleDevice(at::Device device) override {
    communicator_for(device);
    eager_ = true;
  }

  void abort() override {
    ++unfinished_aborts;
    // The watchdog's heartbeat has stopped, and its monitor runs until the abort returns.
    while (!mutex_.try_lock_for(1s)) {
      if (!blocking_wait_) end_process();
    }
    const std::scoped_lock lock(std::adopt_lock, mutex_);
    for (const auto& [key, communicator] : communicators_) {
      if (communicator->aborted) continue;
      communicator->destroy();
      Lane& lane = lanes[communicator->stream.device_index()];
      const Mark last = (std::scoped_lock(lane.mutex), Mark(lane.last));
      if (last.valid()) last.wait();
    }
    --unfinished_aborts;
  }

  void shutdown() override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [key, communicator] : communicators_) communicator->finalize();
    for (const auto& [key, communicator] : communicators_) communicator->destroy();
  }

  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    check_reducible(tensors[0], options.reduceOp);
    if (tensors[0].numel() == 0) return work_for(communicator_for(tensors[0].device()), tensors);
    return collective("allreduce", options, tensors, [op = options.reduceOp](auto& ours, auto& t) {
      ours.reduce_scatter(t[0], Tensors(ours.size, t[0]), op);
    });
  }

  Result reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    check_reducible(tensors[0], options.reduceOp);
    return collective("reduce", options, tensors, [options](auto& ours, auto& t) {
      Tensors inputs(ours.size);
      inputs[options.rootRank] = t[0];
      ours.reduce_scatter(inputs[ours.rank], inputs, options.reduceOp);
    });
  }

  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective("broadcast", options, tensors,
                      [root = options.rootRank](auto& ours, auto& t) {
                        Tensors outputs(ours.size);
                        outputs[root] = t[0];
                        ours.alltoall(outputs, Tensors(ours.size, outputs[ours.rank]));
                      });
  }

  Result allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    Tensors all = outputs[0];
    all.push_back(inputs[0]);
    return collective("allgather", options, all,
                      [](auto& ours, auto& t) { ours.alltoall(t, Tensors(ours.size, t.back())); });
  }

  Result reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    check_reducible(outputs[0], options.reduceOp);
    Tensors all = inputs[0];
    all.push_back(outputs[0]);
    return collective("reduce_scatter", options, all, [op = options.reduceOp](auto& ours, auto& t) {
      ours.reduce_scatter(t.back(), t, op);
    });
  }

  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(output.numel() == size_ * input.numel(), "the pieces must be even");
    std::vector<Tensors> outputs = {output.tensor_split(size_)};
    Tensors inputs = {input};
    return allgather(outputs, inputs, options);
  }

  Result _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(input.numel() == size_ * output.numel(), "the pieces must be even");
    Tensors outputs = {output};
    std::vector<Tensors> inputs = {input.tensor_split(size_)};
    return reduce_scatter(outputs, inputs, options);
  }

  Result alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received,
                       std::vector<int64_t>& sent, const c10d::AllToAllOptions& options) override {
    return collective("alltoall", options, {output, input}, [received, sent](auto& ours, auto& t) {
      ours.alltoall(t[0].split_with_sizes(received), t[1].split_with_sizes(sent));
    });
  }

  Result send(Tensors& tensors, int dst, int) override { return transfer(true, dst, tensors[0]); }
  Result recv(Tensors& tensors, int src, int) override { return transfer(false, src, tensors[0]); }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { group_.emplace(); }

  Result endCoalescing() override {
    const std::vector<Transfer> transfers = std::exchange(group_, std::nullopt).value();
    if (transfers.empty()) return nullptr;
    return launch_transfers("group", communicator_for(transfers[0].memory.device()), transfers);
  }

 private:
  static void check_reducible(const at::Tensor& tensor, c10d::ReduceOp op) {
    const std::set known = {at::kChar, at::kByte,  at::kInt,    at::kLong,
                            at::kHalf, at::kFloat, at::kDouble, at::kBFloat16};
    TORCH_CHECK(known.contains(tensor.scalar_type()), "Unsupported data type for NCCL");
    TORCH_CHECK(op <= c10d::ReduceOp::MAX, "Cannot use a bitwise ReduceOp with NCCL");
  }

  // With a `peer`, it is that of two ranks.
  CommunicatorPointer communicator_for(c10::Device device, int peer = -1) {
    const c10::DeviceGuard guard(device);
    const std::string key =
        peer < 0 ? "all" : c10::str(std::min(rank_, peer), ":", std::max(rank_, peer));
    std::unique_lock lock(mutex_);
    if (const auto known = communicators_.find(key); known != communicators_.end()) {
      TORCH_CHECK(!known->second->aborted, "NCCL communicator was aborted");
      TORCH_CHECK(known->second->stream.device() == device, "the communicator has another device");
      return known->second;
    }
    lock.unlock();
    const auto made = std::make_shared<Communicator>(*store_, key, peer < 0 ? rank_ : rank_ > peer,
                                                     peer < 0 ? size_ : 2, device);
    if (!blocking_) lock.lock();
    made->connect();
    if (blocking_) lock.lock();
    return communicators_[key] = made;
  }

  Result work_for(const CommunicatorPointer& communicator, const Tensors& stash) const {
    return c10::make_intrusive<NcclWork>(communicator, stash, blocking_wait_);
  }

  static void launch(const char* name, const Communicator& communicator, bool on_own_stream,
                     std::function<void()> kernel) {
    Queue& current = queue_of(stream_on(communicator.stream.device()));
    Queue& queue = on_own_stream ? queue_of(communicator.stream) : current;
    if (on_own_stream) queue.wait_for(current.push());
    Lane& lane = lanes[communicator.stream.device_index()];
    const std::scoped_lock lock(lane.mutex);
    lane.calls.emplace_back(name);
    if (lane.last.valid()) queue.wait_for(lane.last);
    lane.last = queue.launch(std::move(kernel));
  }

  template <typename Options, typename Kernel>
  Result collective(const char* name, const Options& options, const Tensors& tensors,
                    Kernel kernel) {
    const CommunicatorPointer communicator = communicator_for(tensors[0].device());
    Tensors memory;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.is_privateuseone() && tensor.is_contiguous(), "Tensors must be dense");
      memory.push_back(peek(tensor).view(-1));
    }
    launch(name, *communicator, options.asyncOp,
           [communicator, memory, kernel] { kernel(*communicator, memory); });
    return options.asyncOp ? work_for(communicator, tensors) : nullptr;
  }

  Result transfer(bool sends, int peer, const at::Tensor& tensor) {
    if (group_) {
      group_->push_back({sends, peer, tensor});
      return nullptr;
    }
    const char* name = sends ? "send" : "recv";
    TORCH_CHECK(peer != rank_, "Trying to ", name, " to self outside a group");
    return launch_transfers(name, communicator_for(tensor.device(), eager_ ? -1 : peer),
                            {{sends, eager_ ? peer : peer > rank_, tensor}});
  }

  Result launch_transfers(const char* name, const CommunicatorPointer& communicator,
                          std::vector<Transfer> transfers) {
    for (Transfer& each : transfers) {
      record_stream(each.memory.storage().data_ptr(), communicator->stream);
      each.memory = peek(each.memory);
    }
    launch(name, *communicator, true,
           [communicator, transfers] { communicator->exchange(transfers); });
    return work_for(communicator, {});
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  const bool blocking_;
  const bool blocking_wait_ = std::getenv("TORCH_NCCL_BLOCKING_WAIT") != nullptr;
  bool eager_ = false;
  std::timed_mutex mutex_;
  std::map<std::string, CommunicatorPointer> communicators_;
  std::optional<std::vector<Transfer>> group_;
};

std::vector<std::string> take_calls() {
  const std::scoped_lock lock(lanes[current_device].mutex);
  return std::exchange(lanes[current_device].calls, {});
}

void fail_network() {
  ++network_errors;
  if (watchdogs > 0) end_process();
}

}  // namespace toy
