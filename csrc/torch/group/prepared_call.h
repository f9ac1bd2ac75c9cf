#pragma once

#include <array>
#include <memory>
#include <vector>

#include "torch/group/session.h"
#include "torch/tensors/snapshot.h"

namespace pgsdk {

// A call that is checked and built once, and then issued any number of times. It is built anew if a
// tensor or the membership has changed, or if its last Work is still in use. The GIL guards it.
class PreparedCall {
 public:
  explicit PreparedCall(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  // These stand in for the session's while a method parses its arguments, and only keep the call.
  int size() const { return session_->size(); }
  WorkPointer issue(const Call& call);
  WorkPointer issue_cached(const Call& call) { return issue(call); }
  WorkPointer issue_pair(const Call& send, const Call& recv) { return issue(send), issue(recv); }
  // Ends that. Returns false if no call was kept.
  bool check();

  WorkPointer start();
  void run();
  const char* name() const {
    return calls_.size() > 1 ? "sendrecv" : name_of(calls_[0].call.signature.kind);
  }
  // How often it has been built.
  uint64_t builds() const { return builds_; }

 private:
  // A call, with all that it refers to. Moving a vector leaves its elements in place.
  struct KeptCall {
    Call call;
    TensorVector outputs;
    TensorVector inputs;
    std::vector<int64_t> output_splits{};
    std::vector<int64_t> input_splits{};
  };
  struct Built {
    std::array<WorkPointer, 2> works;  // The second is the recv of a sendrecv.
    Snapshot snapshot;
    bool repeatable = true;
    bool submitted = false;
  };

  bool is_direct() const;
  std::unique_ptr<Built> build();
  bool can_reuse(const Built& built) const;
  std::unique_ptr<Built> submit(Duration patience);

  std::shared_ptr<Session> session_;
  std::vector<KeptCall> calls_;
  // It is taken out while it is in use, as a hook or another thread may issue this call meanwhile.
  std::unique_ptr<Built> built_;
  uint64_t builds_ = 0;
};

}  // namespace pgsdk
