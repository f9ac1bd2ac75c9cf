#include "core/fault/diagnosis.h"

#include <algorithm>
#include <map>

#include "core/common/text.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;

// A live rank answers without the GIL within milliseconds, even on a loaded host.
constexpr Duration kTimeToAnswer = 500ms;
// Ranks reach a call at different times, so a mismatch waits this long for the late ones. It is
// short enough that the error still comes promptly.
constexpr Duration kTimeToCall = 400ms;
// If all ranks have answered and none is late, the link between two other ranks may be dead. They
// find that out only after kTimeToAnswer, and their error is more useful, so this rank waits for
// it.
constexpr Duration kTimeToHearMore = 250ms;
// Links may have to be opened for the answers, by all ranks at once.
constexpr Duration kTimeForEachLink = 25ms;
constexpr Duration kMaxTimeForLinks = 2s;
constexpr size_t kMaxCallLength = 600;
constexpr size_t kSidesShown = 8;

}  // namespace

void Report::describe(const Collective& collective, int asker) {
  called = true;
  digest = collective.fingerprint().digest;
  pair = collective.pair_with(asker);
  aspects = collective.aspects();
  aspects.dtypes.resize(std::min(aspects.dtypes.size(), kMaxCallLength));
  call = collective.describe();
  if (call.size() > kMaxCallLength) call = call.substr(0, kMaxCallLength) + "...";
}

std::string Report::encode() const {
  MessageWriter writer;
  writer.number(issued).number(transferring ? 1 : 0).number(called ? 1 : 0).number(digest);
  writer.number(pair.sent).number(pair.expected);
  writer.text(aspects.name).text(aspects.dtypes).text(aspects.op).text(aspects.root).text(call);
  return writer.take();
}

Report Report::decode(int peer, Bytes body) {
  MessageReader reader(peer, body);
  const auto text = [&] { return printable(reader.text().substr(0, 2 * kMaxCallLength)); };
  // A braced list is evaluated from left to right.
  return {reader.number(),
          reader.number(1) == 1,
          reader.number(1) == 1,
          reader.number(),
          {reader.number(), reader.number()},
          {text(), text(), text(), text()},
          text()};
}

Diagnosis::Diagnosis(Membership membership, const Links& links, const Collective* collective,
                     TimePoint now)
    : membership_(membership),
      links_(links),
      collective_(collective),
      due_(now + kTimeToAnswer),
      calls_due_(now + kTimeToCall),
      reports_(membership.size),
      unanswered_(membership.size) {
  Duration opening{};
  for (const auto& link : links) {
    if (link && link->dormant()) opening += kTimeForEachLink;
    // This asks now, so that the answer is there when it is needed.
    if (link) link->peer_is_late();
  }
  due_ += std::min(opening, kMaxTimeForLinks);
  Report own;
  own.issued = UINT64_MAX;
  if (collective != nullptr) own.describe(*collective, membership.rank);
  add(membership.rank, own);
}

void Diagnosis::about_deadline(const Operation& operation, Duration waited,
                               std::vector<int> awaited) {
  overdue_ = {operation.describe() + " did not finish " + within_timeout(waited),
              operation.type == Operation::Type::kCollective, std::move(awaited)};
}

void Diagnosis::add(int peer, Report report) {
  // A call that is made after a deadline does not change who was late.
  if (reports_[peer] && (overdue_ || !report.called)) return;
  if (!reports_[peer]) --unanswered_;
  reports_[peer] = std::move(report);
}

void Diagnosis::excuse(int peer) {
  Report report;
  report.issued = UINT64_MAX;
  add(peer, report);
}

template <typename Test>
std::vector<int> Diagnosis::ranks_where(const Test& test) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < membership_.size; ++rank) {
    const std::optional<Report>& report = reports_[rank];
    if (report && test(rank, *report)) ranks.push_back(rank);
  }
  return ranks;
}

bool Diagnosis::awaits_calls(TimePoint now) const {
  if (overdue_ || now >= calls_due_) return false;
  return std::ranges::any_of(reports_, [&](const std::optional<Report>& report) {
    return report && report->issued <= collective_->sequence;
  });
}

TimePoint Diagnosis::due(TimePoint now) const {
  if (awaits_calls(now)) return calls_due_;
  return overdue_ && unanswered_ == 0 ? due_ + kTimeToHearMore : due_;
}

std::optional<Failure> Diagnosis::conclude(TimePoint now) const {
  const bool time_left = now < due_;
  if ((time_left && unanswered_ > 0) || awaits_calls(now)) return std::nullopt;
  if (overdue_) return explain_deadline(*overdue_, now);
  std::vector<int> ranks = mismatched_ranks();
  if (ranks.empty()) {
    // The mismatch is between two other ranks, whose error will say more.
    if (time_left) return std::nullopt;
    ranks = ranks_where([](int, const Report& report) { return report.called; });
  }
  return mismatch(ranks);
}

std::optional<Failure> Diagnosis::proven_mismatch() const {
  if (overdue_ || unanswered_ > 0) return std::nullopt;
  const std::vector<int> ranks = mismatched_ranks();
  return ranks.empty() ? std::nullopt : std::optional(mismatch(ranks));
}

Failure Diagnosis::mismatch(const std::vector<int>& ranks) const {
  return {Cause::kMismatch,
          "operation " + std::to_string(collective_->sequence) + ": the ranks called " +
              difference() + ".\n" + sides() +
              "Every rank must make the same call, with arguments that agree. "
              "No tensor was changed.",
          ranks};
}

// The ranks outside the majority, or else both ends of each piece that does not fit.
std::vector<int> Diagnosis::mismatched_ranks() const {
  std::map<uint64_t, size_t> votes;
  size_t voters = 0;
  for (const std::optional<Report>& report : reports_) {
    if (!report || !report->called) continue;
    ++votes[report->digest];
    ++voters;
  }
  if (votes.size() > 1) {
    return ranks_where([&](int, const Report& report) {
      return report.called && 2 * votes[report.digest] <= voters;
    });
  }
  std::vector<int> ranks = ranks_where([&](int rank, const Report& report) {
    const Collective::Pair own = collective_->pair_with(rank);
    return report.called && (own.sent != report.pair.expected || own.expected != report.pair.sent);
  });
  if (!ranks.empty())
    ranks.insert(std::ranges::lower_bound(ranks, membership_.rank), membership_.rank);
  return ranks;
}

std::string Diagnosis::difference() const {
  using Aspects = Collective::Aspects;
  const Aspects own = collective_->aspects();
  const auto differs = [&](std::string Aspects::* aspect) {
    return std::ranges::any_of(reports_, [&](const std::optional<Report>& report) {
      return report && report->called && report->aspects.*aspect != own.*aspect;
    });
  };
  if (differs(&Aspects::name)) return "different collectives";
  if (differs(&Aspects::root)) return own.name + " with different roots";
  if (differs(&Aspects::dtypes)) return own.name + " with different dtypes";
  if (differs(&Aspects::op)) return own.name + " with different ops";
  return own.name + " with shapes that do not agree";
}

std::string Diagnosis::sides() const {
  std::vector<std::pair<std::string, std::vector<int>>> sides;
  for (int rank = 0; rank < membership_.size; ++rank) {
    const std::optional<Report>& report = reports_[rank];
    const std::string call = !report ? "no answer" : report->called ? report->call : "no call yet";
    auto side = std::ranges::find(sides, call, &decltype(sides)::value_type::first);
    if (side == sides.end()) side = sides.insert(side, {call, {}});
    side->second.push_back(rank);
  }
  std::string text;
  for (size_t i = 0; i < std::min(sides.size(), kSidesShown); ++i) {
    text += "  " + name_ranks(sides[i].second) + ": " + sides[i].first + "\n";
  }
  if (sides.size() <= kSidesShown) return text;
  return text + "  and " + std::to_string(sides.size() - kSidesShown) + " more\n";
}

std::optional<Failure> Diagnosis::explain_deadline(const Overdue& overdue, TimePoint now) const {
  const auto blame = [&](const std::vector<int>& ranks, const char* finding) {
    const std::string number =
        overdue.collective ? "operation " + std::to_string(collective_->sequence) + ": " : "";
    return Failure(Cause::kDeadline,
                   number + overdue.what + " on " + name_rank(membership_.rank) + ": " +
                       (ranks.empty() ? "no rank" : name_ranks(ranks)) + " " + finding,
                   ranks);
  };
  std::vector<int> silent;
  std::vector<int> absent;
  for (int rank = 0; rank < membership_.size; ++rank) {
    if (!reports_[rank]) (links_[rank]->peer_is_late() ? absent : silent).push_back(rank);
  }
  if (!silent.empty()) {
    return blame(silent, "did not answer. Look for a frozen process or a broken network there.");
  }
  if (!absent.empty()) {
    return blame(absent,
                 "had not made this subgroup. Check that each member does, with the same ranks in "
                 "the same order, and the same backend.");
  }
  if (!overdue.collective) {
    return blame(overdue.awaited, "did not do its part. Check that each send has its recv.");
  }
  // A late rank that waits in a send or recv is likely held up by another.
  for (const bool even_if_held_up : {false, true}) {
    const std::vector<int> late = ranks_where([&](int, const Report& report) {
      return report.issued <= collective_->sequence && (even_if_held_up || !report.transferring);
    });
    if (late.empty()) continue;
    return blame(late, "had not called it. Check that every rank does, or raise the timeout.");
  }
  if (now < due(now)) return std::nullopt;
  return blame(overdue.awaited, "was still sending. Raise the timeout.");
}

}  // namespace pgsdk
