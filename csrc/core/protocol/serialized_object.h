#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "core/common/limits.h"
#include "core/memory/array.h"

namespace pgsdk {

inline constexpr size_t kMaxManifestBytes = size_t{4} << 30U;
inline constexpr size_t kMaxSegments = size_t{1} << 20U;
inline constexpr size_t kMaxObjectBytes = size_t{1} << 40U;

// A Python object as bytes, whose size only its sender knows. It has a manifest of plain values,
// and a segment for each tensor, which is sent from where it lies. The receiver allocates each
// segment when its first byte arrives. Not thread-safe.
//
// The wire format is the manifest's size, the number of segments, their sizes, the manifest, and
// then the segments. Each segment starts at a multiple of 16, so that no chunk ends inside an
// element.
class SerializedObject {
 public:
  struct Segment {
    std::shared_ptr<std::byte> memory;  // It is shared, as a cancelled recv passes its object on.
    size_t bytes = 0;
  };

  // Makes an object that is yet to arrive.
  SerializedObject() = default;
  // Copies the manifest, but only refers to the segments. Refuses what is past a limit.
  SerializedObject(std::string_view manifest, Arrays segments);
  SerializedObject(const SerializedObject&) = delete;
  SerializedObject& operator=(const SerializedObject&) = delete;

  // Takes the next bytes from `peer`. Throws ProtocolError.
  void write(int peer, Bytes bytes);
  bool complete() const { return complete_; }
  size_t bytes() const { return wire_bytes_; }

  // These need a complete object. Only a copy, or an object that has arrived, owns its segments.
  std::shared_ptr<SerializedObject> copy() const;
  Cursor wire() const { return {wire_.data(), 0, wire_bytes_}; }
  std::span<const Array> arrays() const { return wire_; }
  std::string_view manifest() const;
  std::span<const Segment> segments() const { return segments_; }

 private:
  struct Prefix {
    uint64_t manifest_bytes = 0;
    uint64_t segment_count = 0;
  };

  size_t table_bytes() const { return prefix_.segment_count * sizeof(uint64_t); }
  uint64_t segment_bytes(size_t index) const;
  void add_to_wire(void* data, size_t bytes);
  std::span<std::byte> allocate(Segment& segment, size_t bytes);
  void open_next(int peer);

  Prefix prefix_;
  Segment front_;  // The segments' sizes, and the manifest.
  std::vector<Segment> segments_;
  Arrays wire_;
  size_t wire_bytes_ = 0;
  std::span<std::byte> unfilled_ = std::as_writable_bytes(std::span(&prefix_, 1));
  bool complete_ = false;
};

}  // namespace pgsdk
