#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/backup.h"
#include "core/exchange.h"
#include "core/operation.h"

namespace pgsdk {

// One rank's piece of the wide side of a collective.
struct Piece {
  Cursor bytes;
  uint64_t digest = 0;  // of what both ends must agree on
};

// Checks a collective's arguments, refusing bad ones, and turns them into plans. Call one of the
// eight methods once; `allgather` and `reduce_scatter` may be repeated, to fuse several. The wide
// side is one array for each rank, or a single array that is cut into equal parts.
class Collective final : public Operation {
 public:
  explicit Collective(Place place) : Operation(Type::kCollective, place), place_(place) {}

  void barrier();
  void allreduce(Arrays arrays, ReduceOp op);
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

  // Asks that a failure leave the outputs as they were, at the cost of a copy of them.
  void restore_on_failure() { backup_ = std::make_unique<Backup>(plans_); }
  // Copies a chunk of the outputs aside. False once there is none left to copy.
  bool save_some() { return backup_ && backup_->save_some(); }
  // Ends the operation, and frees the copy.
  void conclude(SharedFailure failure) {
    if (backup_ && failure) backup_->restore();
    backup_.reset();
    end(std::move(failure));
  }

  std::string describe() const override;
  // What the ranks differ in, if these are the words for two of their calls.
  struct Aspects {
    std::string name, dtypes, op, root;
  };
  Aspects aspects() const;

  std::vector<Plan>& plans() { return plans_; }
  Greeting greeting() const { return greeting_; }
  // Digests of the pieces that go to a peer and come from it; zero where only the digest counts.
  struct Pair {
    uint64_t sent = 0;
    uint64_t expected = 0;
  };
  Pair pair_with(int peer) const { return pairs_.empty() ? Pair{} : pairs_[peer]; }

  uint64_t sequence = 0;

 private:
  void begin(const char* name, const Array* sample, int64_t root = -1);
  void begin_reducing(const char* name, const Array* sample, ReduceOp op, int64_t root = -1);
  Plan& add_plan(Arrays outputs, Arrays inputs);
  template <typename Fill>
  void add_fused(Arrays arrays, bool written, const Fill& fill);
  std::vector<Piece> cut_evenly(const Arrays& wide, const Array& narrow) const;
  void send_piece(Plan& plan, int peer, const Piece& piece);
  void expect_piece(Plan& plan, int peer, const Piece& piece);
  void check_root_only(const Arrays& wide) const;
  void trade(Plan& plan, const std::vector<Piece>& expected, const std::vector<Piece>& sent);

  Place place_;
  const char* name_ = "";
  std::optional<ReduceOp> op_;
  int64_t root_ = -1;
  std::string splits_;
  std::vector<Plan> plans_;
  std::vector<Pair> pairs_;
  Greeting greeting_;
  std::unique_ptr<Backup> backup_;
};

}  // namespace pgsdk
