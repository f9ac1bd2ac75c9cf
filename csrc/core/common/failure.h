#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace pgsdk {

// There is one of these for each Python error class that the core raises. They travel between
// ranks.
enum class Cause : uint8_t { kUsage, kMismatch, kPeer, kDeadline, kAborted, kClosed };

class Failure : public std::runtime_error {
 public:
  Failure(Cause cause, const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), cause_(cause), ranks_(std::move(ranks)) {}

  Cause cause() const { return cause_; }
  const std::vector<int>& ranks() const { return ranks_; }

 private:
  Cause cause_;
  std::vector<int> ranks_;
};

// A peer sent something that the protocol does not allow.
class ProtocolError : public std::runtime_error {
 public:
  ProtocolError(int peer, const std::string& what) : std::runtime_error(what), peer_(peer) {}

  int peer() const { return peer_; }

 private:
  int peer_;
};

inline Failure closed_group(const std::string& name) {
  return {Cause::kClosed, "group \"" + name + "\" has been closed."};
}

[[noreturn]] inline void refuse(const std::string& message) {
  throw Failure(Cause::kUsage, message);
}

}  // namespace pgsdk
