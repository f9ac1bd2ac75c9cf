#include "core/tests/sim_link.h"

#include <algorithm>

namespace pgsdk::test {
namespace {

class SimLink final : public Link {
 public:
  SimLink(Cable& cable, int side) : cable_(cable), now_(cable.network.now), side_(side) {}

  ~SimLink() override {
    for (Cable::Wire& wire : cable_.wires[side_]) {
      wire.objects.remove_if(
          [&](const Cable::SerializedObject& object) { return object.leaves > now_; });
    }
    if (!cable_.silent) cable_.cut(false);
  }

  size_t max_body() const override { return cable_.max_body; }

  bool can_send(Lane lane, size_t /*body_size*/) override {
    // A stream's writes to a peer that is gone are dropped; a ring just stays full.
    return (cable_.broken && cable_.stream) || out(lane).objects.size() < cable_.capacity;
  }

  void send(Lane lane, const Head& head, Bytes body) override {
    CHECK(can_send(lane, body.size()) && body.size() <= max_body());
    if (cable_.broken || cable_.silent) return;
    auto& objects = out(lane).objects;
    Cable::SerializedObject object{head, {body.begin(), body.end()}, now_, now_};
    if (cable_.stream) object.leaves = cable_.after_delay(now_);
    object.arrives = cable_.after_delay(object.leaves);
    if (!objects.empty()) {
      object.leaves = std::max(object.leaves, objects.back().leaves);
      object.arrives = std::max(object.arrives, objects.back().arrives);
    }
    objects.push_back(std::move(object));
  }

  std::optional<Frame> peek(Lane lane) override {
    const Cable::Wire& wire = in(lane);
    if (wire.objects.empty() && cable_.stream) ended_[index(lane)] = now_ >= wire.ends;
    if (wire.objects.empty() || wire.objects.front().arrives > now_) return std::nullopt;
    return Frame{wire.objects.front().head, wire.objects.front().body};
  }

  void pop(Lane lane) override {
    CHECK(peek(lane));
    in(lane).objects.pop_front();
    cable_.after_delay(now_);
  }

  bool flush() override { return false; }

  bool flushed(Lane lane) const override {
    return out(lane).objects.empty() || out(lane).objects.back().leaves <= now_;
  }

  void refresh() override {
    if (cable_.stream) return;
    ended_[0] = ended_[1] = now_ >= std::max(in(Lane::kCollective).ends, in(Lane::kMessage).ends);
  }

  bool ended(Lane lane) const override { return ended_[index(lane)]; }
  bool finish() override { return flushed(Lane::kMessage); }

 private:
  static size_t index(Lane lane) { return static_cast<size_t>(lane); }
  Cable::Wire& out(Lane lane) const { return cable_.wires[side_][index(lane)]; }
  Cable::Wire& in(Lane lane) const { return cable_.wires[1 - side_][index(lane)]; }

  Cable& cable_;
  const TimePoint& now_;
  int side_;
  bool ended_[kLaneCount] = {};
};

}  // namespace

Cable::Cable(Network& network)
    : network(network),
      max_body(network.random.pick({64, 192, 1024, 4096, 65536})),
      capacity(network.random.pick({1, 1, 2, 16})),
      most_delay_us(network.random.pick({0, 0, 20, 100})),
      stream(network.random.one_in(2)) {}

TimePoint Cable::after_delay(TimePoint start) {
  const TimePoint end = start + std::chrono::microseconds(network.random.below(most_delay_us + 1));
  network.busy_until = std::max(network.busy_until, end);
  return end;
}

void Cable::cut(bool lossy) {
  if (std::exchange(broken, true)) return;
  for (auto& side : wires) {
    for (Wire& wire : side) {
      while (lossy && !wire.objects.empty() && wire.objects.back().arrives > network.now) {
        wire.objects.pop_back();
      }
      const TimePoint last = wire.objects.empty() ? network.now : wire.objects.back().arrives;
      wire.ends = after_delay(std::max(network.now, last));
    }
  }
}

std::unique_ptr<Link> make_sim_link(Cable& cable, int side) {
  return std::make_unique<SimLink>(cable, side);
}

}  // namespace pgsdk::test
