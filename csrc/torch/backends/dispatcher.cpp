// The dispatcher's callers: submitting, waiting and closing.
#include "torch/backends/dispatcher.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "core/common/limits.h"
#include "core/common/text.h"
#include "core/common/thread.h"
#include "torch/util/gil.h"

namespace pgsdk::backends {
namespace {

constexpr std::chrono::milliseconds kSignalInterval(50);
constexpr int kTriesToFail = 100;
// How long `close` waits for the backends to close. After a failure, one may never return.
constexpr std::chrono::seconds kClosingTime(10);
constexpr std::chrono::milliseconds kShortClosingTime(500);

// Lets the core's callback executor keep a promise.
class Notice final : public Operation {
 public:
  Notice(Place place, const Job& job)
      : Operation(Type::kCollective, place), words_(job.describe()) {
    attachment = std::make_unique<Keeper>(job.promise);
    timeout = job.timeout;
    watcher = job.watcher;
    end(job.failure);
  }

  std::string describe() const override { return words_; }
  Summary summary() const override { return {"future"}; }

 private:
  struct Keeper final : Attachment {
    explicit Keeper(std::shared_ptr<Promise> promise) : promise(std::move(promise)) {}
    void notify(const SharedFailure& failure) override { promise->keep(failure); }
    std::shared_ptr<Promise> promise;
  };

  std::string words_;
};

// False if `limit` came first. Answers Ctrl-C.
template <typename Done>
bool await(std::unique_lock<std::mutex>& lock, std::condition_variable& changed, TimePoint limit,
           const Done& done) {
  while (!changed.wait_until(lock, std::min(limit, Clock::now() + kSignalInterval), done)) {
    if (Clock::now() >= limit) return false;
    lock.unlock();
    check_signals();
    lock.lock();
  }
  return true;
}

}  // namespace

Dispatcher::Dispatcher(std::shared_ptr<Communicator> communicator, std::string name, Routes routes,
                       pybind11::object maker)
    : communicator_(std::move(communicator)),
      place_(communicator_->place()),
      name_(std::move(name)),
      maker_(std::move(maker)),
      routes_(std::move(routes)) {}

bool Dispatcher::native_on_cpu() const {
  const auto route = routes_.find(c10::DeviceType::CPU);
  return route != routes_.end() && route->second.backend == "native";
}

bool Dispatcher::has_threads() {
  const std::scoped_lock lock(mutex_);
  return threads_ > 0;
}

SharedFailure Dispatcher::named(Cause cause, const std::string& what) const {
  return std::make_shared<const Failure>(cause, "group \"" + name_ + "\": " + what);
}

Dispatcher::Route& Dispatcher::route_for(const Job& job) {
  const auto route = routes_.find(job.device.type());
  if (route != routes_.end()) return route->second;
  std::string served;
  for (const auto& [device, each] : routes_) {
    served += (served.empty() ? "\"" : ", \"") + c10::DeviceTypeName(device, true) + "\"";
  }
  refuse("a tensor is on the device \"" + job.device.str() +
         "\", but this group has a backend only for " + served + ". Name one in backend={...}.");
}

std::shared_ptr<Job> Dispatcher::submit(Call call, Duration timeout, const Submit& submit) {
  if (communicator_->in_forked_child()) communicator_->failure();  // refuses it
  auto job = std::make_shared<Job>(std::move(call), timeout);
  // An on_start hook runs under the lock below, and would wait for itself.
  thread_local const Dispatcher* submitting = nullptr;
  if (submitting == this) refuse("a hook cannot issue an operation on its own group.");
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(submitting, this)] { submitting = outer; });
  const std::scoped_lock in_order(order_);
  {
    const std::scoped_lock lock(mutex_);
    if (closing_) throw closed_group(name_);
    if (failure_) throw Failure(*failure_);
  }
  if (unfinished_ >= kMaxPendingOperations) refuse_more_operations();
  try {
    job->call.is_transfer() ? submit_transfer(*job, submit) : submit_collective(*job, submit);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    job->use.reset();
    throw;
  }
  try {
    admit(job);
  } catch (const std::exception& error) {
    // The other ranks have heard of the call by now.
    fail(own_fault(place_.rank, error));
    const SharedFailure failure = communicator_->failure();
    finish(*job, failure);
  }
  return job;
}

// Transfers run beside collectives and each other, so they must keep apart in memory.
void Dispatcher::claim_memory(Job& job) {
  Accesses accesses;
  if (!job.device.is_meta()) job.outline->list_accesses(accesses);
  const std::scoped_lock lock(mutex_);
  for (const auto& use : hazards_.conflicts(accesses, job.call.is_transfer())) {
    refuse("a tensor shares memory with " + use->operation().describe() +
           ", which is still pending on the backend \"" + job.backend +
           "\". Wait for that first, or pass another tensor.");
  }
  job.use = hazards_.add(*job.outline, accesses);
}

void Dispatcher::check_readable(std::span<const Access> accesses) {
  const std::scoped_lock lock(mutex_);
  for (const auto& use : hazards_.conflicts(accesses, true)) refuse_unwritten(use->operation());
}

void Dispatcher::submit_collective(Job& job, const Submit& submit) {
  Route none;
  Route& route = job.call.kind == Kind::kBarrier ? none : route_for(job);
  if (job.call.restore && !job.device.is_cpu() && route.backend != "native") {
    refuse("on a device, only the backend \"native\" takes restore=True. Reduce a copy instead.");
  }
  std::shared_ptr<Collective> outline = job.call.as_collective(place_);
  job.pin();
  job.backend = route.backend;
  job.outline = outline;
  claim_memory(job);
  // Making a backend blocks until all ranks do, so the first call always sees that they are there.
  if (route.checked || !route.used) job.check = outline;
  if (job.call.kind != Kind::kBarrier) outline->check_only();
  outline->silent = !job.check;
  submit([&](Place, Tensors&) { return outline; });
  route.used = true;
}

void Dispatcher::submit_transfer(Job& job, const Submit& submit) {
  const Route& route = route_for(job);
  std::shared_ptr<Transfer> outline = job.call.as_transfer(place_);
  if (!route.checked && !job.call.peer) {
    refuse("a recv from any rank needs options={\"check\": True} with the backend \"" +
           route.backend + "\".");
  }
  job.pin();
  job.backend = route.backend;
  job.outline = outline;
  claim_memory(job);
  job.source = outline->peer;
  if (!route.checked) {
    outline->attachment = std::make_unique<Tensors>();
    return;
  }
  Header header(*outline);
  header.ticket = tickets_++;
  job.header = at::empty({sizeof header}, at::dtype(at::kByte).device(at::kCPU));
  std::memcpy(job.header.data_ptr(), &header, sizeof header);
  submit([&](Place, Tensors& kept) {
    Array array = kept.output(job.header);
    array.dtype.name = Header::kName;
    return job.check = std::make_shared<Transfer>(outline->type, place_, std::move(array),
                                                  job.call.peer, job.call.tag);
  });
}

void Dispatcher::admit(const std::shared_ptr<Job>& job) {
  std::unique_lock lock(mutex_);
  ++unfinished_;
  if (stopping_)
    return end(*job, failure_ ? failure_ : named(Cause::kClosed, "it has been closed."));
  pending_.push_back(job);
  if (!std::exchange(monitored_, true)) spawn("pgsdk-monitor", [this] { monitor(); });
  if (std::exchange(monitor_dozes_, false)) monitor_woken_.notify_one();
  if (job->call.kind == Kind::kRecv && job->check) return;  // `take_header` goes on with it
  Worker& worker = worker_for(*job);
  const auto carrier = worker.carriers.find(job->device.type());
  // With nothing to wait for, it is launched by its caller, as in torch. So launches on several
  // groups keep the program's order.
  if (!job->check && !worker.busy && worker.queue.empty() && carrier != worker.carriers.end() &&
      carrier->second->on_device) {
    worker.busy = true;
    lock.unlock();
    attempt(worker, job);
    lock.lock();
    worker.busy = false;
    if (!stopping_) return;
  } else {
    worker.queue.push_back(job);
  }
  worker.woken.notify_one();
}

Dispatcher::Worker& Dispatcher::worker_for(const Job& job) {
  Channel channel;
  if (job.call.kind == Kind::kSend) channel = {job.device.type(), place_.rank, job.source};
  if (job.call.kind == Kind::kRecv) channel = {job.device.type(), job.source, place_.rank};
  const auto [entry, added] = workers_.try_emplace(channel);
  Worker& worker = entry->second;
  if (added) {
    worker.channel = channel;
    spawn("pgsdk-backend", [this, &worker] { serve(worker); });
  }
  return worker;
}

// Detached, as a backend may never return.
void Dispatcher::spawn(const char* name, std::function<void()> body) {
  start_thread(name, [self = shared_from_this(), body = std::move(body)] {
    try {
      body();
    } catch (const std::exception& error) {
      self->give_up_on(error);
    }
    const std::scoped_lock lock(self->mutex_);
    --self->threads_;
    self->changed_.notify_all();
  }).detach();
  ++threads_;
}

// For a thread that cannot go on. Others would wait for it in vain.
void Dispatcher::give_up_on(const std::exception& error) noexcept {
  for (int tries = 0; tries < kTriesToFail; ++tries) {
    try {
      return fail(own_fault(place_.rank, error));
    } catch (const std::exception&) {
      std::this_thread::sleep_for(kSignalInterval);  // memory may come free
    }
  }
}

void Dispatcher::take_header(const std::shared_ptr<Job>& job) {
  if (job->call.kind != Kind::kRecv || !job->check || !job->check->done()) return;
  if (job->check->failure()) return finish(*job, job->check->failure());
  const int source = static_cast<const Transfer&>(*job->check).peer;
  const Header expected(static_cast<const Transfer&>(*job->outline));
  const auto& sent = *static_cast<const Header*>(job->header.const_data_ptr());
  if (sent.bytes != expected.bytes || sent.words != expected.words) {
    const std::string words(sent.words.data(), strnlen(sent.words.data(), sent.words.size()));
    return fail({Cause::kMismatch,
                 name_rank(source) + " sent " + printable(words) + ", but " +
                     name_rank(place_.rank) + " called " + job->describe() +
                     ". Both must pass the same dtype and shape. No tensor was changed.",
                 {std::min(source, place_.rank), std::max(source, place_.rank)}});
  }
  const std::scoped_lock lock(mutex_);
  if (stopping_ || std::exchange(job->queued, true)) return;
  job->source = source;
  Worker& worker = worker_for(*job);
  worker.queue.push_back(job);
  worker.woken.notify_one();
}

void Dispatcher::finish(Job& job, const SharedFailure& failure) {
  const std::scoped_lock untouched(job.touching);
  const std::scoped_lock lock(mutex_);
  end(job, failure);
}

void Dispatcher::end(Job& job, const SharedFailure& failure) {
  if (job.done) return;
  job.unpin();
  job.failure = failure;
  job.done = true;
  --unfinished_;
  make_ready(job);
}

void Dispatcher::make_ready(Job& job) {
  changed_.notify_all();
  // From here on it is the device's streams that keep order, as in torch.
  job.use.reset();
  job.unpin();
  if (job.ready.exchange(true) || !job.promise) return;
  job.promise->stream = job.stream;
  std::shared_ptr<Operation> notice = std::make_shared<Notice>(place_, job);
  if (!callbacks_.post(notice)) throw std::bad_alloc();
}

std::shared_ptr<Promise> Dispatcher::promise(Job& job) {
  std::vector<c10::Device> devices;
  if (has_streams(job.device)) devices.push_back(job.device);
  auto made = std::make_shared<Promise>();
  made->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  made->results = job.results;
  std::unique_lock lock(mutex_);
  if (job.promise) return job.promise;
  if (!job.ready) job.watcher = callbacks_.next_watcher();
  job.promise = made;
  if (!job.ready) return made;
  made->stream = job.stream;
  const SharedFailure failure = job.failure;
  lock.unlock();
  made->keep(failure);
  return made;
}

void Dispatcher::wait(const std::shared_ptr<Job>& job, std::optional<Duration> timeout) {
  if (!job->done && communicator_->in_forked_child()) communicator_->failure();  // refuses it
  const TimePoint limit = timeout ? Clock::now() + *timeout : kNever;
  if (job->check && !job->check->done() && !job->done) {
    communicator_->wait(*job->check, timeout, check_signals);
  }
  if (job->check && job->check->done() && job->check->failure()) {
    finish(*job, job->check->failure());
  }
  if (!job->done) take_header(job);
  std::unique_lock lock(mutex_);
  const auto over = [&] { return job->done || (job->ready && !timeout); };
  if (!await(lock, changed_, limit, over)) {
    lock.unlock();
    fail_overdue(*job, timeout.value_or(Duration()));
    lock.lock();
    await(lock, changed_, kNever, over);
  }
  const std::shared_ptr<Promise> promise = job->promise;
  const SharedFailure failure = job->failure;
  const bool on_its_way = !job->done;
  lock.unlock();
  if (on_its_way) job->block_current_stream();
  // Whoever has waited expects the future to be complete too.
  if (promise) {
    promise->keep(failure);
    promise->future->wait();
  }
}

bool Dispatcher::poll(const std::shared_ptr<Job>& job) {
  if (job->done) return true;
  if (job->check) communicator_->poll(*job->check);
  look_after(job, Clock::now());
  return job->done;
}

void Dispatcher::retire() { stop(named(Cause::kAborted, "its membership has changed.")); }

void Dispatcher::close(std::optional<Duration> patience) {
  if (communicator_->in_forked_child()) return;
  const auto give_up = [this] {
    communicator_->abort("closed the group with work still pending");
    const SharedFailure failure = communicator_->failure();
    stop(failure ? failure : named(Cause::kClosed, "it has been closed."));
  };
  const TimePoint due = patience ? Clock::now() + *patience : kNever;
  std::unique_lock lock(mutex_);
  closing_ = true;
  if (!monitored_) return;
  bool drained = false;
  try {
    drained = await(lock, changed_, due, [&] { return unfinished_ == 0; });
  } catch (...) {
    give_up();
    throw;
  }
  lock.unlock();
  if (drained) {
    stop(communicator_->failure());
  } else {
    give_up();
  }
  lock.lock();
  const TimePoint now = Clock::now();
  const TimePoint limit =
      std::clamp(failure_ ? now : due, now + kShortClosingTime, now + kClosingTime);
  await(lock, changed_, limit, [&] { return threads_ == 0; });
  lock.unlock();
  callbacks_.drain(due, check_signals);
}

}  // namespace pgsdk::backends
