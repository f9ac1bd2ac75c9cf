#include "core/trace/status.h"

#include <concepts>
#include <span>

namespace pgsdk {
namespace {

constexpr size_t kMaxText = 2000;

std::string json(std::string_view text) {
  std::string out = "\"";
  for (const char c : text.substr(0, kMaxText)) {
    if (c == '\n') {
      out += "\\n";
      continue;
    }
    if (c == '"' || c == '\\') out += '\\';
    out += static_cast<unsigned char>(c) < ' ' ? '?' : c;
  }
  return out + '"';
}

std::string json(std::integral auto number) { return std::to_string(number); }
std::string json(Duration time) { return json(std::chrono::nanoseconds(time).count()); }
std::string json(TimePoint time) { return json(time.time_since_epoch()); }
std::string json(const Record& record) { return to_json(record); }
std::string json(const Total& total);

template <typename T>
std::string json(std::span<const T> values) {
  std::string out = "[";
  for (const T& value : values) out += (out.size() > 1 ? "," : "") + json(value);
  return out + ']';
}

class Object {
 public:
  // What is not `known` is left out.
  template <typename T>
  Object& add(const char* key, const T& value, bool known = true) {
    if (known) text_ += (text_.size() > 1 ? "," : "") + json(key) + ':' + json(value);
    return *this;
  }

  std::string text() const { return text_ + '}'; }

 private:
  std::string text_ = "{";
};

std::string json(const Total& total) {
  return Object()
      .add("name", total.name)
      .add("succeeded", total.succeeded)
      .add("failed", total.failed)
      .add("bytes", total.bytes)
      .add("time", total.time)
      .text();
}

}  // namespace

std::string to_json(const Record& record) {
  return Object()
      .add("name", record.name)
      .add("epoch", record.epoch)
      .add("sequence", record.sequence, record.collective())
      .add("dtype", record.dtype, !record.dtype.empty())
      .add("shape", std::span(record.shape.data(), record.dimensions), !record.dtype.empty())
      .add("bytes", record.bytes)
      .add("peer", record.peer, record.peer != Record::kNone)
      .add("tag", record.tag, record.tag >= 0)
      .add("start", record.start)
      .add("end", record.end, !record.pending())
      .add("awaited", 1, record.pending() && record.awaited)
      .add("cause", static_cast<int>(record.cause), record.failed)
      .text();
}

std::string to_json(const std::string& group, const Status& status) {
  return Object()
      .add("version", kStatusVersion)
      .add("group", group)
      .add("identity", status.identity)
      .add("rank", status.membership.rank)
      .add("size", status.membership.size)
      .add("epoch", status.membership.epoch)
      .add("root_ranks", std::span(status.root_ranks), !status.root_ranks.empty())
      .add("job_ranks", std::span(status.job_ranks), !status.job_ranks.empty())
      .add("issued", status.issued)
      .add("pending", status.pending)
      .add("closed", static_cast<int>(status.closed))
      .add("failure", status.failure ? status.failure->what() : "", status.failure != nullptr)
      .add("now", Clock::now())
      .add("wall", std::chrono::system_clock::now().time_since_epoch())
      .add("awaited", std::span(status.awaited))
      .add("waited", std::span(status.waited))
      .add("totals", std::span(status.totals))
      .add("records", std::span(status.records))
      .text();
}

}  // namespace pgsdk
