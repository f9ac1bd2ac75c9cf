// The algorithms that let a tensor enter or leave each host once, however many ranks it has.
#include <algorithm>

#include "core/collectives/planner.h"

namespace pgsdk {
namespace {

// Past this, a root sends each host a slice to pass on, and so sends the tensor only once.
constexpr size_t kScatteredBroadcastBytes = 64 * kKiB;

size_t most_residents(const Topology& topology) {
  return std::ranges::max(topology.residents(), {}, &std::vector<int>::size).size();
}

}  // namespace

std::vector<int> Planner::one_from_each_host(int root) const {
  std::vector<int> ranks(topology_.residents().size());
  for (size_t host = 0; host < ranks.size(); ++host) {
    ranks[host] = topology_.relay(static_cast<int>(host), root);
  }
  return ranks;
}

void Planner::layered_broadcast(const Part& part) {
  const int root = collective_->root();
  const Cursor& all = part.result;
  const std::vector<int> envoys = one_from_each_host(root);
  const int envoy = envoys[topology_.hosts()[rank_]];
  if (rank_ == envoy && (envoys.size() <= 2 || all.remaining() <= kScatteredBroadcastBytes)) {
    direct_broadcast(envoys, all, root);
  } else if (rank_ == envoy) {
    const size_t root_host = topology_.hosts()[root];
    const auto slice = [&](int rank) {
      const size_t host = topology_.hosts()[rank];
      if (host == root_host) return Cursor();
      return slice_of(all, host < root_host ? host : host - 1, envoys.size() - 1);
    };
    for (Route& route : add_round(envoys).routes) {
      if (rank_ == root) route.data = slice(route.peer);
      if (route.peer == root) route.landing = slice(rank_);
    }
    for (Route& route : add_round(envoys).routes) {
      if (rank_ == root || route.peer == root) continue;
      route.data = slice(rank_);
      route.landing = slice(route.peer);
    }
  }
  direct_broadcast(neighbours(), all, envoy);
}

bool Planner::layered_reduce(const Part& part) {
  const int root = collective_->root();
  const std::vector<int> envoys = one_from_each_host(root);
  const int envoy = envoys[topology_.hosts()[rank_]];
  const Cursor segment = part.result.slice(next_offset(kPlannerScratch), kPlannerScratch);
  const Cursor partial = scratch(0, segment.remaining());
  const double early = early_divisor(reducer_of(part), most_residents(topology_));
  direct_reduce(neighbours(), segment, partial, envoy).reducer =
      reducer_of(part).dividing_by(early);
  if (rank_ == envoy) {
    direct_reduce(envoys, partial, segment, root).reducer =
        reducer_of(part).dividing_by(topology_.size() / early);
  }
  return offset_ >= part.result.remaining();
}

void Planner::find_clients() {
  if (!clients_.empty()) return;
  const std::vector<int>& here = neighbours();
  clients_.resize(here.size());
  for (const int rank : everyone_) {
    const int relay = topology_.relay(topology_.hosts()[rank_], rank);
    clients_[std::ranges::lower_bound(here, relay) - here.begin()].push_back(rank);
  }
}

// Each rank's piece goes to its relay on each host, which passes it on to its neighbours.
void Planner::layered_allgather(const Part& part) {
  find_clients();
  const std::vector<int>& hosts = topology_.hosts();
  Plan& across = add_round(everyone_);
  across.own = part.own;
  across.result = part.result;
  for (Route& route : across.routes) {
    if (topology_.relay(hosts[route.peer], rank_) == route.peer) route.data = part.own;
    if (topology_.relay(hosts[rank_], route.peer) == rank_) {
      route.landing = part.expected[route.peer].bytes;
    }
  }
  for (size_t turn = 0; turn < clients_[0].size(); ++turn) {
    const auto piece = [&](size_t seat) {
      return turn < clients_[seat].size() ? part.expected[clients_[seat][turn]].bytes : Cursor();
    };
    Plan& inside = add_round(neighbours());
    for (size_t seat = 0; seat < inside.routes.size(); ++seat) {
      inside.routes[seat].data = piece(inside.self);
      inside.routes[seat].landing = piece(seat);
    }
  }
}

// The reverse: a relay reduces its host's terms of each client's piece, and sends the client that.
bool Planner::layered_reduce_scatter(const Part& part) {
  find_clients();
  const size_t fewest = std::ranges::min(topology_.residents(), {}, &std::vector<int>::size).size();
  size_t most_clients = 0;
  for (const std::vector<int>& host : topology_.residents()) {
    most_clients += (host.size() + fewest - 1) / fewest;
  }
  const size_t length = round_down(kPlannerScratch / most_clients, kCacheLine);
  const size_t offset = next_offset(length);
  const auto segment = [&](int rank) { return part.sent[rank].bytes.slice(offset, length); };
  const double early = early_divisor(reducer_of(part), most_residents(topology_));

  std::vector<Cursor> partials(everyone_.size());
  for (size_t turn = 0; turn < clients_[0].size(); ++turn) {
    Plan& inside = add_round(neighbours());
    inside.reducer = reducer_of(part).dividing_by(early);
    for (size_t seat = 0; seat < inside.routes.size(); ++seat) {
      if (turn >= clients_[seat].size()) continue;
      const int client = clients_[seat][turn];
      inside.routes[seat].terms = segment(client);
      if (seat != inside.self) continue;
      inside.own = segment(client);
      inside.result = partials[client] = scratch(turn * length, inside.own.remaining());
    }
  }
  Plan& across = add_round(everyone_);
  across.reducer = reducer_of(part).dividing_by(topology_.size() / early);
  across.own = partials[rank_];
  across.result = part.result.slice(offset, length);
  for (Route& route : across.routes) {
    route.terms = partials[route.peer];
    route.contributes = topology_.relay(topology_.hosts()[route.peer], rank_) == route.peer;
  }
  return std::ranges::all_of(
      part.sent, [&](const Piece& piece) { return piece.bytes.remaining() <= offset_; });
}

}  // namespace pgsdk
