#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/collectives/backup.h"
#include "core/collectives/delivery.h"
#include "core/collectives/plan.h"
#include "core/protocol/operation.h"

namespace pgsdk {

// One rank's piece of the wide side of a collective.
struct Piece {
  Cursor bytes;
  uint64_t digest = 0;  // of what both ends must agree on
};

// The form in which float32 sums may cross between hosts.
enum class Compression : uint8_t { kNone, kBf16, kInt8 };

// Checks a collective's arguments, refusing bad ones, and says which bytes go where. Call one of
// the eight methods once; `allgather` and `reduce_scatter` may be repeated, to fuse several. The
// wide side is one array for each rank, or a single array that is cut into equal parts.
class Collective final : public Operation {
 public:
  enum class Pattern : uint8_t {
    kNothing,
    kAllreduce,
    kBroadcast,
    kReduce,
    kAllgather,
    kReduceScatter,
    kPieces,
  };
  // The arrays of one dtype, or one of several fused calls.
  struct Part {
    Arrays inputs;  // the cursors point into these two
    Arrays outputs;
    // What this rank gives itself, and where that goes. With no wide side, `result` is all of it.
    Cursor own;
    Cursor result;
    std::vector<Piece> sent;  // by rank; if empty, each gets `own`
    std::vector<Piece> expected;
    std::optional<Reducer> reducer;
    const DType* wire = nullptr;  // if it may be compressed
  };

  explicit Collective(Place place) : Operation(Type::kCollective, place), place_(place) {}

  void barrier();
  // A barrier under another name, which must outlive it, with a root or else -1.
  void announce(const char* name, int64_t root = -1);
  // The same for an allreduce whose terms travel as objects. `shape` is compared as text.
  void announce_sparse(DType dtype, const std::string& shape, ReduceOp op);
  void allreduce(Arrays arrays, ReduceOp op, Compression compression = Compression::kNone);
  void broadcast(Arrays arrays, int64_t root);
  void reduce(Arrays arrays, int64_t root, ReduceOp op);
  void allgather(Arrays wide, Array input);
  void reduce_scatter(Array output, Arrays wide, ReduceOp op);
  // After repeated calls of those two: refuses an output that overlaps another call's arrays.
  void check_fused_overlap() const;
  // `wide` is empty off the root.
  void gather(Arrays wide, Array input, int64_t root);
  void scatter(Array output, Arrays wide, int64_t root);
  void alltoall(Arrays outputs, Arrays inputs);
  // Cuts the first dimension, evenly where there are no splits.
  void alltoall(Array output, Array input, std::span<const int64_t> output_splits,
                std::span<const int64_t> input_splits);

  // After the call: the ranks only compare it, and no data is read or written.
  void check_only() { pattern_ = Pattern::kNothing; }
  // Asks that a failure leave the outputs as they were, at the cost of a copy of them.
  void restore_on_failure();
  // Copies a chunk of the outputs aside. False once there is none left to copy.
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
  // What the ranks differ in, if these are the words for two of their calls.
  struct Aspects {
    std::string name, dtypes, op, root;
  };
  Aspects aspects() const;

  Pattern pattern() const { return pattern_; }
  int root() const { return static_cast<int>(root_); }
  const std::vector<Part>& parts() const { return parts_; }
  Greeting greeting() const { return greeting_; }
  // Digests of the pieces that go to a peer and come from it; zero where only the digest counts.
  struct Pair {
    uint64_t sent = 0;
    uint64_t expected = 0;
  };
  Pair pair_with(int peer) const;

  uint64_t sequence = 0;
  std::unique_ptr<Delivery> delivery;  // if objects go with it
  bool silent = false;                 // it only takes its number, and no peer hears of it

 private:
  void list_own_accesses(Accesses& accesses) const override;
  void begin(const char* name, Pattern pattern, const Array* sample, int64_t root = -1);
  void set_op(ReduceOp op);
  Part& add_part(Arrays outputs, Arrays inputs);
  void add_fused(Arrays arrays, bool written);
  std::vector<Piece> cut_evenly(const Arrays& wide, const Array& narrow) const;
  std::vector<Piece> only_for_root(const Array& array) const;
  void check_root_only(const Arrays& wide) const;
  void weigh_pieces(Part& part);
  void check_overlap(Part& part);
  void trade(Part& part);

  Place place_;
  Pattern pattern_ = Pattern::kNothing;
  const char* name_ = "";
  std::optional<ReduceOp> op_;
  int64_t root_ = -1;
  bool writes_ = true;     // its outputs, which a broadcast's root only reads
  bool in_place_ = false;  // an input is the memory of an output
  std::string sparse_dtype_;
  std::string sparse_shape_;
  std::string extras_;  // further arguments, as `describe` shows them
  std::vector<Part> parts_;
  Greeting greeting_;
  std::unique_ptr<Backup> backup_;
};

}  // namespace pgsdk
