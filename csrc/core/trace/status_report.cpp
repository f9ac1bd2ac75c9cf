#include "core/trace/status_report.h"

#include <sys/socket.h>

#include <cerrno>
#include <exception>

namespace pgsdk {
namespace {

constexpr Duration kTimeToRead = std::chrono::seconds(10);

bool send_text(const Descriptor& socket, const std::string& text, TimePoint limit) {
  const auto length = static_cast<uint32_t>(text.size());
  const std::string framed =
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t count = send(socket.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0) {
      rest.remove_prefix(count);
      continue;
    }
    if (errno != EAGAIN || Clock::now() >= limit) return false;
    std::vector<pollfd> events{{socket.get(), POLLOUT, 0}};
    sleep_on(events, limit);
  }
  return true;
}

}  // namespace

void send_status_report(const Descriptor& socket,
                        const std::vector<std::function<std::string()>>& sources) {
  const TimePoint limit = Clock::now() + kTimeToRead;
  try {
    for (const auto& source : sources) {
      const std::string text = source();
      if (!text.empty() && !send_text(socket, text, limit)) return;
    }
    send_text(socket, {}, limit);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the reader misses the end
  }
}

}  // namespace pgsdk
