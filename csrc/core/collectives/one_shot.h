// The short way for a small collective in a flat group: one frame to each peer, one from each, and
// no plan. The frames are those that `Exchange` would send, so each rank may take either way.
#pragma once

#include <span>
#include <vector>

#include "core/collectives/collective.h"
#include "core/collectives/exchange.h"

namespace pgsdk {

// Runs one collective at a time. Not thread-safe.
class OneShot {
 public:
  OneShot(int rank, const Links& links);

  // False if a piece takes more than a frame, or does not lie side by side.
  bool start(const Collective& collective, Greeting greeting);
  // Throws ProtocolError.
  Exchange::Step step();
  // The peers that have not been heard.
  std::vector<int> awaited() const;

 private:
  struct Leg {
    int peer;
    Bytes sent{};
    std::span<std::byte> landing{};  // of terms, only the size counts
    bool greeted = false;
    std::optional<Frame> frame = std::nullopt;
  };

  bool lay_out(const Collective& collective, const Collective::Part& part);
  void hear(Leg& leg);
  void write_outputs();

  int rank_;
  const Links& links_;
  std::vector<Leg> legs_;
  std::vector<const std::byte*> terms_;  // by rank

  const Reducer* reducer_ = nullptr;
  Bytes own_;
  std::span<std::byte> result_;
  Greeting greeting_;
  uint64_t balance_ = 0;
  bool mismatch_ = false;
  bool written_ = false;
};

}  // namespace pgsdk
