#include "torch/backends/adapter.h"

namespace pgsdk::backends {

Adapter::Adapter(const pybind11::object& made)
    : membership{made.attr("rank").cast<int>(), made.attr("size").cast<int>()},
      device(made.attr("device").cast<at::Device>()),
      on_device(made.attr("on_device").cast<bool>()),
      made_(made) {}

void Adapter::abort() {
  std::call_once(aborted_, [this] {
    const DeviceScope scope(device);
    interrupt();
    made_.call("abort");
  });
}

void Adapter::close() {
  std::call_once(aborted_, [] {});
  const DeviceScope scope(device);
  release();
  made_.call("close");
}

}  // namespace pgsdk::backends
