#include "core/protocol/serialized_object.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <string>

#include "core/common/failure.h"
#include "core/memory/copy.h"

namespace pgsdk {
namespace {

constexpr size_t kAlignment = 16;
constexpr size_t kHugePage = 2 * kMiB;
constexpr DType kByte{Element::kUint8, 1, "uint8"};
constexpr std::array<std::byte, kAlignment> kPadding{};

// Returns what is past its limit, or an empty string.
std::string excess(size_t manifest_bytes, size_t segment_count, size_t segment_bytes) {
  const auto past = [](size_t count, const char* what, size_t limit) {
    return std::to_string(count) + what + ", where the limit is " + std::to_string(limit);
  };
  if (manifest_bytes > kMaxManifestBytes) {
    return past(manifest_bytes, " bytes outside tensors", kMaxManifestBytes);
  }
  if (segment_count > kMaxSegments) return past(segment_count, " tensors", kMaxSegments);
  if (segment_bytes > kMaxObjectBytes) {
    return past(segment_bytes, " bytes or more in tensors", kMaxObjectBytes);
  }
  return {};
}

// Stops once past the limit, and so cannot overflow.
size_t add_capped(size_t total, size_t bytes) {
  return total > kMaxObjectBytes ? total : bytes > kMaxObjectBytes ? bytes : total + bytes;
}

}  // namespace

SerializedObject::SerializedObject(std::string_view manifest, Arrays segments)
    : prefix_{manifest.size(), segments.size()}, complete_(true) {
  size_t total = 0;
  for (const Array& segment : segments) total = add_capped(total, segment.bytes);
  if (const std::string what = excess(manifest.size(), segments.size(), total); !what.empty()) {
    refuse("the object has " + what + ". Send it in parts.");
  }
  wire_.reserve(2 + (2 * segments.size()));
  add_to_wire(&prefix_, sizeof(prefix_));
  const std::span<std::byte> front = allocate(front_, table_bytes() + manifest.size());
  std::byte* next = front.data();
  for (Array& segment : segments) {
    const uint64_t bytes = segment.bytes;
    next = std::ranges::copy(std::as_bytes(std::span(&bytes, 1)), next).out;
    wire_bytes_ += bytes;
    wire_.push_back(std::move(segment));
    add_to_wire(const_cast<std::byte*>(kPadding.data()), round_up(bytes, kAlignment) - bytes);
  }
  next = std::ranges::copy(std::as_bytes(std::span(manifest)), next).out;
  std::fill(next, front.data() + front.size(), std::byte{});
}

void SerializedObject::add_to_wire(void* data, size_t bytes) {
  if (bytes == 0) return;
  wire_.emplace_back(data, kByte, std::array{static_cast<int64_t>(bytes)});
  wire_bytes_ += bytes;
}

std::span<std::byte> SerializedObject::allocate(Segment& segment, size_t bytes) {
  const size_t padded = round_up(bytes, kAlignment);
  // Page faults on fresh small pages would cost more than the transfer does.
  const size_t unit = bytes >= 2 * kHugePage ? kHugePage : kCacheLine;
  void* memory = nullptr;
  if (posix_memalign(&memory, unit, std::max(padded, kAlignment)) != 0) throw std::bad_alloc();
  if (unit == kHugePage) madvise(memory, round_down(bytes, unit), MADV_HUGEPAGE);
  segment.memory.reset(static_cast<std::byte*>(memory), std::free);
  segment.bytes = bytes;
  add_to_wire(memory, padded);
  return {segment.memory.get(), padded};
}

uint64_t SerializedObject::segment_bytes(size_t index) const {
  uint64_t bytes = 0;
  std::memcpy(&bytes, front_.memory.get() + (index * sizeof(bytes)), sizeof(bytes));
  return bytes;
}

std::string_view SerializedObject::manifest() const {
  return {reinterpret_cast<const char*>(front_.memory.get()) + table_bytes(),
          prefix_.manifest_bytes};
}

std::shared_ptr<SerializedObject> SerializedObject::copy() const {
  auto made = std::make_shared<SerializedObject>();
  std::array<std::byte, 16 * kKiB> scratch;  // NOLINT(*-member-init): written before it is read
  for (Cursor rest = wire(); rest.remaining() > 0;) {
    made->write(0, rest.read(std::min(rest.remaining(), scratch.size()), scratch.data()));
  }
  return made;
}

void SerializedObject::write(int peer, Bytes bytes) {
  while (!bytes.empty()) {
    if (complete_) throw ProtocolError(peer, "bytes past the end of an object");
    const size_t part = std::min(bytes.size(), unfilled_.size());
    copy_chunk(unfilled_.data(), bytes.data(), part);
    bytes = bytes.subspan(part);
    unfilled_ = unfilled_.subspan(part);
    while (unfilled_.empty() && !complete_) open_next(peer);
  }
}

void SerializedObject::open_next(int peer) {
  if (segments_.empty()) {
    size_t total = 0;
    for (size_t i = 0; front_.memory && i < prefix_.segment_count; ++i) {
      total = add_capped(total, segment_bytes(i));
    }
    const std::string what = excess(prefix_.manifest_bytes, prefix_.segment_count, total);
    if (!what.empty()) throw ProtocolError(peer, "an object with " + what);
  }
  if (!front_.memory) {
    add_to_wire(&prefix_, sizeof(prefix_));
    unfilled_ = allocate(front_, table_bytes() + prefix_.manifest_bytes);
  } else if (segments_.size() < prefix_.segment_count) {
    const uint64_t bytes = segment_bytes(segments_.size());
    unfilled_ = allocate(segments_.emplace_back(), bytes);
  } else {
    complete_ = true;
  }
}

}  // namespace pgsdk
