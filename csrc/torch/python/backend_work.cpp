#include "torch/python/backend_work.h"

#include "pgsdk/backend.h"
#include "torch/group/session.h"
#include "torch/python/arguments.h"
#include "torch/util/gil.h"

namespace py = pybind11;

namespace pgsdk::backends {

BackendWork::BackendWork(std::shared_ptr<Dispatcher> dispatcher, std::shared_ptr<Job> job,
                         c10d::OpType type)
    : Work(dispatcher->communicator(), job->check ? job->check : job->outline, type),
      dispatcher_(std::move(dispatcher)),
      job_(std::move(job)) {}

void BackendWork::finish_within(std::optional<Duration> timeout) {
  {
    const WithoutGil released;
    dispatcher_->wait(job_, timeout);
  }
  if (const SharedFailure known = failure()) throw Failure(*known);
}

void BackendWork::cancel() {
  if (job_->call.kind != Kind::kRecv || !job_->check) return;
  const WithoutGil released;
  dispatcher_->communicator()->withdraw(static_cast<Transfer&>(*job_->check), cancelled_recv());
  dispatcher_->poll(job_);
}

std::string BackendWork::describe() const {
  return job_->outline->describe() + (!job_->done ? ", pending"
                                      : failure() ? ", failed"
                                                  : ", done");
}

bool BackendWork::isCompleted() {
  const WithoutGil released;
  return dispatcher_->poll(job_);
}

void BackendWork::synchronize() {
  if (job_->ready && !job_->done) job_->block_current_stream();
}

int BackendWork::sourceRank() const {
  if (job_->call.kind != Kind::kRecv || !job_->ready || failure()) {
    refuse("only a recv that has finished has a source rank.");
  }
  return job_->source;
}

std::vector<at::Tensor> BackendWork::result() {
  finish_within(std::nullopt);
  return job_->results;
}

c10::intrusive_ptr<c10::ivalue::Future> BackendWork::watch() {
  const WithoutGil released;
  return dispatcher_->promise(*job_)->future;
}

void bind(py::module_& module) {
  module.attr("ABI_VERSION") = plugin::kAbiVersion;
  const py::class_<BackendWork, Work, c10::intrusive_ptr<BackendWork>> work(module, "BackendWork");

  using Routes = std::vector<std::tuple<std::string, std::string, bool>>;
  py::class_<Dispatcher, std::shared_ptr<Dispatcher>>(module, "Dispatcher")
      .def(py::init([](Session& session, std::string name, const Routes& listed, py::object maker) {
        Dispatcher::Routes routes;
        for (const auto& [device, backend, checked] : listed) {
          routes[at::Device(device).type()] = {backend, checked};
        }
        auto dispatcher = std::make_shared<Dispatcher>(session.communicator(), std::move(name),
                                                       std::move(routes), std::move(maker));
        session.dispatch_with(dispatcher);
        return dispatcher;
      }))
      .def("has_pending", &Dispatcher::has_pending)
      .def("has_threads", &Dispatcher::has_threads)
      .def("retire",
           [](Dispatcher& self) {
             const WithoutGil released;
             self.retire();
           })
      .def("close", [](Dispatcher& self, std::optional<double> patience) {
        const WithoutGil released;
        self.close(patience ? std::optional(duration_from_seconds(*patience)) : std::nullopt);
      });
}

}  // namespace pgsdk::backends
