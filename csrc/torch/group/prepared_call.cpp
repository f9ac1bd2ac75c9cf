#include "torch/group/prepared_call.h"

#include "torch/work/sendrecv_work.h"

namespace pgsdk {
namespace {

// `run` keeps the GIL for about as long as pinning its tensors would take, in the hope that it ends
// by then and need not pin them. Set by `python benchmarks/limits.py`.
constexpr Duration kTimeToPin = std::chrono::nanoseconds(100);
constexpr Duration kMaxPatience = std::chrono::microseconds(50);

}  // namespace

WorkPointer PreparedCall::issue(const Call& call) {
  calls_.reserve(2);
  KeptCall& kept =
      calls_.emplace_back(KeptCall{call, call.first.outputs.vec(), call.first.inputs.vec()});
  kept.call.first = {kept.outputs, kept.inputs};
  if (call.splits) {
    kept.output_splits.assign(call.splits->output.begin(), call.splits->output.end());
    kept.input_splits.assign(call.splits->input.begin(), call.splits->input.end());
    kept.call.splits = {kept.output_splits, kept.input_splits};
  }
  return {};
}

bool PreparedCall::check() {
  if (calls_.empty()) return false;
  if (is_direct()) {
    built_ = build();
  } else {
    for (const KeptCall& kept : calls_) session_->check(kept.call);
  }
  return true;
}

bool PreparedCall::is_direct() const {
  return session_->is_direct(calls_.front().call) &&
         (calls_.size() == 1 || session_->is_direct(calls_.back().call));
}

std::unique_ptr<PreparedCall::Built> PreparedCall::build() {
  auto built = std::make_unique<Built>();
  for (size_t index = 0; index < calls_.size(); ++index) {
    const KeptCall& kept = calls_[index];
    built->works.at(index) = session_->build(kept.call);
    // The copies that these need are used up by one run.
    built->repeatable &= !kept.call.options.restore;
    for (const TensorVector* side : {&kept.outputs, &kept.inputs}) {
      for (const at::Tensor& tensor : *side) {
        built->repeatable &= !tensor.is_conj() && !tensor.is_neg();
        built->snapshot.add(tensor);
      }
    }
  }
  ++builds_;
  return built;
}

bool PreparedCall::can_reuse(const Built& built) const {
  for (const WorkPointer& work : built.works) {
    if (!work) break;
    if (!session_->is_current(*work)) return false;
    if (built.submitted && (!built.repeatable || work.use_count() > 1 || !work->is_spent())) {
      return false;
    }
  }
  return built.snapshot.is_current();
}

std::unique_ptr<PreparedCall::Built> PreparedCall::submit(Duration patience) {
  std::unique_ptr<Built> built = std::move(built_);
  if (!built || !can_reuse(*built)) [[unlikely]] {
    built = build();
  }
  const auto& [first, second] = built->works;
  first->renew();
  if (second) second->renew();
  built->submitted = true;
  first->submit(calls_[0].call.options.timeout.value_or(session_->timeout()), second.get(),
                patience);
  return built;
}

WorkPointer PreparedCall::start() {
  if (!is_direct()) {
    const Call& first = calls_[0].call;
    return calls_.size() == 1 ? session_->issue(first)
                              : session_->issue_pair(first, calls_[1].call);
  }
  std::unique_ptr<Built> built = submit({});
  const auto& [first, second] = built->works;
  WorkPointer work = session_->batches().note(second ? join_sendrecv(first, second) : first);
  built_.swap(built);
  return work;
}

void PreparedCall::run() {
  if (!is_direct()) return start()->finish_within(std::nullopt);
  const size_t tensors = calls_[0].outputs.size() + calls_[0].inputs.size();
  std::unique_ptr<Built> built =
      submit(std::min<Duration>(kMaxPatience, Communicator::kBriefTime + (tensors * kTimeToPin)));
  finish_all(std::span(built->works).first(calls_.size()), std::nullopt);
  built_.swap(built);
}

}  // namespace pgsdk
