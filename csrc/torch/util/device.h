// The current device belongs to a thread, and on a new thread it is device 0. Many calls to a
// device's runtime create a context there, so each call is made with its own device current.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

namespace pgsdk {

inline bool has_streams(c10::Device device) { return !device.is_cpu() && !device.is_meta(); }

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Makes a device current for a scope, if it is one with streams.
class DeviceScope {
 public:
  explicit DeviceScope(c10::Device device) {
    if (has_streams(device)) guard_.reset_device(device);
  }

 private:
  c10::OptionalDeviceGuard guard_;
};

// The end of what a stream holds when this is made. Any thread may use it or drop it.
class StreamEvent {
 public:
  explicit StreamEvent(c10::Stream stream) : stream_(stream), event_(stream.device_type()) {
    const DeviceScope scope(stream_.device());
    event_.record(stream);
  }
  StreamEvent(const StreamEvent&) = delete;
  StreamEvent& operator=(const StreamEvent&) = delete;

  ~StreamEvent() {
    try {
      const DeviceScope scope(stream_.device());
      const c10::Event destroyed = std::move(event_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the runtime has shut down
    }
  }

  c10::Stream stream() const { return stream_; }

  bool has_passed() const {
    const DeviceScope scope(stream_.device());
    return event_.query();
  }

  void block(c10::Stream stream) const {
    const DeviceScope scope(stream_.device());
    event_.block(stream);
  }

 private:
  c10::Stream stream_;
  c10::Event event_;
};

}  // namespace pgsdk
