#include "core/common/text.h"

#include <array>
#include <cstdio>

namespace pgsdk {

std::string name_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (first > 0) text += ", ";
    text += std::to_string(ranks[first]);
    if (last > first) text += "-" + std::to_string(ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string name_rank(int rank) { return name_ranks({&rank, 1}); }

std::string format_shape(std::span<const int64_t> shape) {
  std::string text = "[";
  for (const int64_t extent : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(extent);
  }
  return text + "]";
}

std::string format_seconds(Duration duration) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g s", std::chrono::duration<double>(duration).count());
  return text.data();
}

std::string within_timeout(Duration timeout) {
  return "within " + format_seconds(timeout) + " (its timeout)";
}

std::string printable(std::string_view text) {
  std::string clean(text);
  for (char& message : clean) {
    if (message != '\n' && (message < ' ' || message > '~')) message = '?';
  }
  return clean;
}

}  // namespace pgsdk
