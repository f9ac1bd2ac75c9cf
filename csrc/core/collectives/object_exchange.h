#pragma once

#include <memory>
#include <vector>

#include "core/protocol/operation.h"
#include "core/protocol/serialized_object.h"

namespace pgsdk {

class P2PEngine;
class Transfer;

// Sends the objects of a collective, each from its origin to every rank. They travel while it is
// that collective's turn, and it ends once they have. Not thread-safe.
//
// In a small group, an origin sends to each rank itself. In a large one, the objects are passed
// along a tree, so that no rank needs more than a few links. Each hop is a send and a recv.
class ObjectExchange {
 public:
  // Indexed by rank. It holds this rank's own object, an empty one for each other origin, and null
  // for ranks that send none.
  using Objects = std::vector<std::shared_ptr<SerializedObject>>;

  ObjectExchange(Membership membership, Objects objects)
      : membership_(membership), objects_(std::move(objects)) {}

  void start(P2PEngine& p2p);
  // Forwards what has arrived. Returns true if anything had.
  bool advance(P2PEngine& p2p);
  bool finished() const { return arriving_.empty() && leaving_.empty(); }
  // The size of this rank's own object.
  size_t bytes() const {
    return objects_[membership_.rank] ? objects_[membership_.rank]->bytes() : 0;
  }
  std::span<const Array> own_arrays() const {
    return objects_[membership_.rank] ? objects_[membership_.rank]->arrays()
                                      : std::span<const Array>();
  }
  // The peers that an object is still coming from or going to.
  std::vector<int> awaited() const;

 private:
  struct Hop {
    std::shared_ptr<Transfer> transfer;
    int origin;
  };

  bool direct() const;
  int toward(int origin) const;
  Hop submit(P2PEngine& p2p, Operation::Type type, int origin, int peer) const;
  void pass_on(P2PEngine& p2p, int origin);

  Membership membership_;
  Objects objects_;
  std::vector<Hop> arriving_;
  std::vector<Hop> leaving_;
};

}  // namespace pgsdk
