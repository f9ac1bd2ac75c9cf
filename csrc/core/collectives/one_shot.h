// One-shot algorithm for small collectives in a flat group: every rank sends one frame to each peer
// and receives one from each, with no plan. The frames are the same as those of the direct
// algorithms, so each rank may choose either way for itself.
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

  // Returns false if a piece needs more than one frame, or is not contiguous.
  bool start(const Collective& collective, Fingerprint fingerprint);
  // Throws ProtocolError.
  Progress step();
  // The peers whose frames have not arrived.
  std::vector<int> awaited() const;

 private:
  struct Peer {
    int rank;
    Bytes sent{};
    std::span<std::byte> destination{};  // In a reduction, only its size is used.
    bool fingerprint_sent = false;
    std::optional<Frame> frame = std::nullopt;
  };

  bool lay_out(const Collective& collective, const Collective::Part& part);
  void take_fingerprint(Peer& peer);
  void write_outputs();

  int rank_;
  const Links& links_;
  std::vector<Peer> peers_;
  std::vector<const std::byte*> operands_;  // By rank.

  const Reducer* reducer_ = nullptr;
  Bytes own_;
  std::span<std::byte> result_;
  Fingerprint fingerprint_;
  uint64_t balance_ = 0;
  bool mismatch_ = false;
  bool written_ = false;
};

}  // namespace pgsdk
