#pragma once

#include <memory>
#include <vector>

#include "core/protocol/operation.h"
#include "core/protocol/serialized_object.h"

namespace pgsdk {

class Courier;
class Transfer;

// The parcels of a collective, each of which goes from its origin to every rank. They travel
// while it is that collective's turn, and it ends once they have. Not thread-safe.
//
// In a small group an origin sends to each rank itself. In a large one, the parcels are passed
// along one tree, so that no rank needs more than a few links.
class Delivery {
 public:
  // By rank: this rank's own parcel, an empty one for each other origin, and otherwise null.
  using Parcels = std::vector<std::shared_ptr<Parcel>>;

  Delivery(Place place, Parcels parcels) : place_(place), parcels_(std::move(parcels)) {}

  void start(Courier& courier);
  // Passes on what has arrived. True if anything had.
  bool advance(Courier& courier);
  bool finished() const { return arriving_.empty() && leaving_.empty(); }
  // Of this rank's own parcel.
  size_t bytes() const { return parcels_[place_.rank] ? parcels_[place_.rank]->bytes() : 0; }
  std::span<const Array> own_arrays() const {
    return parcels_[place_.rank] ? parcels_[place_.rank]->arrays() : std::span<const Array>();
  }
  // The peers that a parcel is still coming from or going to.
  std::vector<int> awaited() const;

 private:
  struct Leg {
    std::shared_ptr<Transfer> transfer;
    int origin;
  };

  bool direct() const;
  int toward(int origin) const;
  Leg submit(Courier& courier, Operation::Type type, int origin, int peer) const;
  void pass_on(Courier& courier, int origin);

  Place place_;
  Parcels parcels_;
  std::vector<Leg> arriving_;
  std::vector<Leg> leaving_;
};

}  // namespace pgsdk
