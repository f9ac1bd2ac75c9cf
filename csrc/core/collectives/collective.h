#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/collectives/backup.h"
#include "core/collectives/object_exchange.h"
#include "core/collectives/plan.h"
#include "core/protocol/operation.h"
#include "core/protocol/signature.h"

namespace pgsdk {

// The part of a tensor that goes to one rank, or comes from it.
struct Piece {
  Cursor bytes;
  uint64_t digest = 0;  // Covers what its sender and its receiver must agree on.
};

// The form in which float32 sums may travel between hosts.
enum class Compression : uint8_t { kNone, kBf16, kInt8 };

// How an alltoall of two tensors cuts their first dimension. An empty list means even cuts.
struct Splits {
  std::span<const int64_t> output;
  std::span<const int64_t> input;
};

// One call of a collective. It refuses bad arguments, hashes the rest into the call's fingerprint,
// and cuts the tensors into the pieces that the algorithms move.
class Collective final : public Operation {
 public:
  // The tensors of one dtype, or one of several fused calls. Each part is planned by itself.
  struct Part {
    Arrays inputs;  // The cursors below point into these two.
    Arrays outputs;
    size_t bytes = 0;  // The size of the larger of the two.
    // What this rank contributes to its own result, and where that result goes. For an operation in
    // place, `result` is all of the data.
    Cursor own;
    Cursor result;
    // Both are by rank. If `sent` is empty, every rank gets `own`.
    std::vector<Piece> sent;
    std::vector<Piece> expected;
    std::optional<Reducer> reducer;
    const DType* wire = nullptr;  // The shorter form that it may travel in.
  };

  // Until tensors are added, the ranks only compare the call, as in a barrier. `name` replaces the
  // name of the kind in that comparison and in messages, and must be a literal.
  Collective(Membership membership, const Signature& signature, const char* name = nullptr);

  // Adds the call's tensors. An operation in place has only outputs. A side with a piece for each
  // rank is a list, or one array that is cut into equal parts, or else empty off the root.
  // An allgather or a reduce_scatter may be given several pairs, which are then fused.
  void add(Arrays outputs, Arrays inputs, const std::optional<Splits>& splits = std::nullopt);
  // After several calls of `add`: refuses an output that overlaps another pair's arrays.
  void check_fused_overlap() const;
  // After `add`: lets the float32 sums of an allreduce travel in a shorter form.
  void compress(Compression compression);
  // Describes a sparse tensor, which travels as an object. The ranks compare `shape` as text.
  void describe_sparse(DType dtype, const std::string& shape);

  // In place of `add`: orders the call with other operations as if it wrote and read these arrays.
  void reserve(Arrays written, Arrays read) { reserved_ = {std::move(written), std::move(read)}; }

  // After `add`: the ranks only compare the call, and no data is read or written.
  void check_only() { moves_data_ = false; }
  // Asks that a failure leave the outputs as they were, at the cost of a copy of them.
  void restore_on_failure();
  // Makes one chunk of that copy. Returns false once there is none left.
  bool save_some() { return backup_ && backup_->save_some(); }
  // Ends the operation, and frees the copy.
  void conclude(SharedFailure failure) noexcept {
    if (backup_ && failure) backup_->restore();
    backup_.reset();
    end(std::move(failure));
  }

  std::string describe() const override;
  Summary summary() const override;
  Sides sides() override {
    if (parts_.size() != 1 || in_place_) return {};
    return {parts_[0].outputs, parts_[0].inputs};
  }
  // The arguments as text, so that a mismatch can say which of them differs.
  struct Aspects {
    std::string name, dtypes, op, root;
  };
  Aspects aspects() const;

  CallKind kind() const { return signature_.kind; }
  int root() const { return static_cast<int>(signature_.peer.value_or(-1)); }
  // The parts that have data to move.
  std::span<const Part> parts() const {
    return std::span(parts_).first(moves_data_ ? parts_.size() : 0);
  }
  Fingerprint fingerprint() const { return fingerprint_; }
  // The digests of the pieces that go to a peer and come from it. They are zero if the call's own
  // digest covers those.
  struct Pair {
    uint64_t sent = 0;
    uint64_t expected = 0;
  };
  Pair pair_with(int peer) const;

  uint64_t sequence = 0;
  std::unique_ptr<ObjectExchange> objects;  // Set if objects travel with the call.
  bool silent = false;  // It only takes a sequence number, and no peer hears of it.
  // While this is set, the call does not start, and so later collectives wait too.
  std::atomic<bool> held = false;

 private:
  void list_own_accesses(Accesses& accesses) const override;
  template <typename Value>
  void hash(const Value& value);
  Part& add_part(Arrays outputs, Arrays inputs);
  void add_in_place(Arrays arrays, bool written);
  void cut_allgather(Part& part);
  void cut_reduce_scatter(Part& part);
  void cut_gather_or_scatter(Part& part);
  void cut_alltoall(Part& part, const std::optional<Splits>& splits);
  std::vector<Piece> cut_evenly(const Arrays& wide, const Array& narrow) const;
  void balance_pieces(Part& part);
  void check_overlap(Part& part);

  const Membership membership_;
  const Signature signature_;
  const char* name_;
  bool moves_data_ = true;
  bool writes_ = true;     // Whether it writes its outputs. A broadcast's root only reads them.
  bool in_place_ = false;  // Whether an input is the memory of an output.
  std::string sparse_dtype_;
  std::string sparse_shape_;
  std::string extras_;  // Further arguments, as `describe` shows them.
  std::vector<Part> parts_;
  struct {
    Arrays written, read;
  } reserved_;
  Fingerprint fingerprint_;
  std::unique_ptr<Backup> backup_;
};

}  // namespace pgsdk
