#pragma once

#include <memory>
#include <vector>

#include "core/protocol/operation.h"
#include "core/protocol/serialized_object.h"

namespace pgsdk {

class P2PEngine;
class Transfer;

// The objects of a collective, each of which goes from its origin to every rank. They travel
// while it is that collective's turn, and it ends once they have. Not thread-safe.
//
// In a small group an origin sends to each rank itself. In a large one, the objects are passed
// along one tree, so that no rank needs more than a few links.
class Delivery {
 public:
  // By rank: this rank's own serialized object, an empty one for each other origin, and otherwise
  // null.
  using Objects = std::vector<std::shared_ptr<SerializedObject>>;

  Delivery(Place place, Objects objects) : place_(place), objects_(std::move(objects)) {}

  void start(P2PEngine& p2p);
  // Passes on what has arrived. True if anything had.
  bool advance(P2PEngine& p2p);
  bool finished() const { return arriving_.empty() && leaving_.empty(); }
  // Of this rank's own serialized object.
  size_t bytes() const { return objects_[place_.rank] ? objects_[place_.rank]->bytes() : 0; }
  std::span<const Array> own_arrays() const {
    return objects_[place_.rank] ? objects_[place_.rank]->arrays() : std::span<const Array>();
  }
  // The peers that a serialized object is still coming from or going to.
  std::vector<int> awaited() const;

 private:
  struct Leg {
    std::shared_ptr<Transfer> transfer;
    int origin;
  };

  bool direct() const;
  int toward(int origin) const;
  Leg submit(P2PEngine& p2p, Operation::Type type, int origin, int peer) const;
  void pass_on(P2PEngine& p2p, int origin);

  Place place_;
  Objects objects_;
  std::vector<Leg> arriving_;
  std::vector<Leg> leaving_;
};

}  // namespace pgsdk
