#pragma once

#include <vector>

#include "core/collectives/plan.h"
#include "core/transport/host_segment.h"
#include "core/transport/workspace.h"

namespace pgsdk {

// Runs rounds whose team shares a `HostSegment`. It does what an `Exchange` would, with the same
// bits, but in supersteps and with no frames. Not thread-safe.
class HostExchange {
 public:
  // A group on a single host may have larger slots, as it needs no memory for TCP.
  HostExchange(const std::vector<int>& team, size_t self, bool single_host, const Links& links,
               Workspace& workspace);

  HostSegment& segment() { return segment_; }
  const HostSegment& segment() const { return segment_; }
  // Whether the round's team is this one's, and the segment is not known to be unavailable.
  bool takes(const Plan& plan) const;

  void start(Plan& plan, Fingerprint fingerprint);
  // Runs at most one superstep. After kDeclined, which all members get alike, no output has been
  // written, the calls have been compared, and an `Exchange` must run the round.
  Progress step();

 private:
  using Layout = HostSegment::Layout;
  struct Arrival {
    const std::byte* bytes;
    Cursor destination;
  };

  bool prefers_links(Cursor Edge::* source) const;
  void next_window();
  Progress decline();
  void post();
  Layout lay_out(Cursor Edge::* source) const;
  void stage(Cursor Edge::* source, const Layout& layout, std::byte* slot);
  bool calls_differ(bool all_posted) const;
  bool read();
  void receive(bool more);
  void reduce(const Reducer& reducer, size_t length);

  HostSegment segment_;
  Workspace& workspace_;
  std::vector<const std::byte*> operands_;
  std::vector<Arrival> arrivals_;

  Plan* plan_ = nullptr;
  Fingerprint fingerprint_;
  Target target_ = Target::kCached;
  bool declines_ = false;
  // What the round's `Plan::sliced` was, and how much of that lies in the windows so far.
  Cursor whole_;
  size_t windowed_ = 0;
  enum class Phase : uint8_t { kStarting, kFirstPosted, kPosted, kOwnCopy };
  Phase phase_ = Phase::kStarting;
};

}  // namespace pgsdk
