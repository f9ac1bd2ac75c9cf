// What lets a shrunken group go on over the links that it had.
#pragma once

#include <memory>
#include <vector>

#include "core/protocol/message_queue.h"

namespace pgsdk {

// Clears the collective lanes of a failed operation's frames: each side sends a marker, and drops
// all that comes before the other's.
class LaneSweeper {
 public:
  explicit LaneSweeper(size_t size) : markers_(size) {}

  // `survivors` are the old ranks of the new ones.
  void regroup(const std::vector<int>& survivors, int new_rank);
  bool clean() const { return clean_; }
  // True if anything moved.
  bool sweep(const Links& links);

 private:
  struct Markers {
    int owed = 0;
    int awaited = 0;
  };

  std::vector<Markers> markers_;
  bool clean_ = true;
};

// The links to ranks that were voted out. They stay open, as their end would tell such a rank that
// the others are dead, and it might go on alone. Nothing that comes over them is looked at.
class Outcasts {
 public:
  // Takes the links that are left in `links`, with the messages that `message queue` holds for
  // them.
  Outcasts(Links links, MessageQueue& messages);

  // Delivers the last messages. False once all of these ranks have closed their ends.
  bool tend();

 private:
  Links links_;
  MessageQueue messages_;
};

}  // namespace pgsdk
