// The two parts that let a group keep its links when it shrinks.
#pragma once

#include <memory>
#include <vector>

#include "core/protocol/message_queue.h"

namespace pgsdk {

// Removes a failed collective's frames from the collective lanes. Each side sends a marker, and
// drops all that arrives before the other side's marker.
class LaneDrainer {
 public:
  explicit LaneDrainer(size_t size) : markers_(size) {}

  // `survivors` are the ranks that the new members had before.
  void regroup(const std::vector<int>& survivors, int new_rank);
  bool clean() const { return clean_; }
  // Returns true if anything moved.
  bool drain(const Links& links);

 private:
  struct Markers {
    int owed = 0;
    int awaited = 0;
  };

  std::vector<Markers> markers_;
  bool clean_ = true;
};

// The links to ranks that were voted out. They stay open, because their end would tell such a rank
// that the others are dead, and it might then go on alone. Whatever arrives on them is dropped.
class ExcludedPeers {
 public:
  // Takes the links that are left in `links`, with the messages that `messages` holds for them.
  ExcludedPeers(Links links, MessageQueue& messages);

  // Delivers the last messages. Returns false once all of these ranks have closed their ends.
  bool flush();

 private:
  Links links_;
  MessageQueue messages_;
};

}  // namespace pgsdk
