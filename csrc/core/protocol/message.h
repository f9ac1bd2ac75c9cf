// What travels on the message lane, and how the bodies of messages are encoded.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/failure.h"
#include "core/common/rank_set.h"
#include "core/transport/transport.h"

namespace pgsdk {

// The kinds of messages. Each comment says what the head's fields and the body hold.
enum class MessageKind : uint8_t {
  kFragment = 1,  // body: the start of a message that is longer than a frame
  kLayout,        // body: the dtype and shape of this peer's sends from now on
  kEager,         // tag: below zero for an object; body: a whole small send
  kOffer,         // tag; first: the send's id
  kAccept,        // first: the id of an offer that a recv has matched; second: room for bulk
  kDecline,       // first: the id of an offer that no recv will ever match
  kChunk,         // first: the id of an accepted send; body: its next bytes
  kCredit,        // first: room that is given back for eager sends
  kQuery,         // first: the collective that the sender asks about
  kReport,        // body: the answer
  kPing,
  kPong,
  // From here to kDecided, first is the round of consensus. From kPrepare to kRefuse, second is the
  // number of the ballot.
  kVote,     // body: whether to shrink, the flag, the minimum, and the unreachable ranks
  kPrepare,  // body: the dead ranks
  kPromise,  // body: the last ballot that the sender accepted, and its value
  kPropose,  // body: the dead ranks, and the value
  kAccepted,
  kRefuse,
  kDecided,  // body: the decision; if it shrinks the group, later messages are of the new epoch
  kFailure,  // first: how many collectives the sender completed; body: the failure
  kLeaving,  // first: how many collectives the sender has issued, and ever will
  kGoodbye,  // It says that the end of the connection, which follows, is not a death.
};

inline Head head_of(MessageKind kind, uint64_t first = 0, int32_t tag = 0) {
  return {static_cast<uint32_t>(kind), tag, first, 0};
}

class MessageWriter {
 public:
  MessageWriter& number(uint64_t value) {
    body_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }

  MessageWriter& text(std::string_view value) {
    number(value.size());
    body_ += value;
    return *this;
  }

  template <typename T>
  MessageWriter& numbers(const std::vector<T>& values) {
    number(values.size());
    for (const T value : values) number(static_cast<uint64_t>(value));
    return *this;
  }

  std::string take() { return std::move(body_); }

 private:
  std::string body_;
};

// Throws ProtocolError rather than read past the end, or return a value past its limit.
class MessageReader {
 public:
  MessageReader(int peer, Bytes body) : peer_(peer), rest_(body) {}

  uint64_t number(uint64_t limit = UINT64_MAX) {
    uint64_t value = 0;
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
    if (value > limit) {
      throw ProtocolError(peer_, "the number " + std::to_string(value) + ", where the limit is " +
                                     std::to_string(limit));
    }
    return value;
  }

  std::string text() {
    const Bytes bytes = take(number());
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  template <typename T>
  std::vector<T> numbers(size_t count_limit, uint64_t value_limit) {
    std::vector<T> values(number(count_limit));
    for (T& value : values) value = static_cast<T>(number(value_limit));
    return values;
  }

  RankSet ranks(int size) {
    RankSet set(size);
    for (const int rank : numbers<int>(size, size - 1)) set.add(rank);
    return set;
  }

 private:
  Bytes take(size_t count) {
    if (count > rest_.size()) throw ProtocolError(peer_, "a message that is cut short");
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  int peer_;
  Bytes rest_;
};

}  // namespace pgsdk
