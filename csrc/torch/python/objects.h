// The methods that carry Python objects, in the form that methods.cpp binds.
#pragma once

#include <array>

#include "torch/group/session.h"
#include "torch/python/arguments.h"

namespace pgsdk {

// torch has no such methods, so an argument that looks like its options is just an object.
struct ObjectMethod {};

struct BroadcastObject : ObjectMethod {
  static constexpr const char* kName = "broadcast_object";
  static constexpr std::array kArguments = {"obj", "root", "timeout", "allow_pickle"};
  static constexpr const char* kDoc =
      R"doc(broadcast_object($self, /, obj, root, timeout=None, allow_pickle=False)
--

Gives every rank the root's `obj`, as `work.result()`. The other ranks' `obj` is ignored.
Plain data and tensors always arrive; other classes only if the receiver passes
`allow_pickle=True`, or lists them there.)doc";

  static WorkPointer call(Session& session, const Arguments& in);
};

struct AllgatherObject : ObjectMethod {
  static constexpr const char* kName = "allgather_object";
  static constexpr std::array kArguments = {"obj", "timeout", "allow_pickle"};
  static constexpr const char* kDoc =
      R"doc(allgather_object($self, /, obj, timeout=None, allow_pickle=False)
--

Gives every rank the list of all ranks' `obj`, as `work.result()`. `allow_pickle` is as in
`broadcast_object`.)doc";

  static WorkPointer call(Session& session, const Arguments& in);
};

struct SendObject : ObjectMethod {
  static constexpr const char* kName = "send_object";
  static constexpr std::array kArguments = {"obj", "dst", "tag", "timeout"};
  static constexpr const char* kDoc = R"doc(send_object($self, /, obj, dst, tag=0, timeout=None)
--

Sends `obj` to `dst`. Objects are ordered for each peer and tag, apart from all else.)doc";

  static WorkPointer call(Session& session, const Arguments& in);
};

struct RecvObject : ObjectMethod {
  static constexpr const char* kName = "recv_object";
  static constexpr std::array kArguments = {"src", "tag", "timeout", "allow_pickle"};
  static constexpr const char* kDoc =
      R"doc(recv_object($self, /, src=None, tag=0, timeout=None, allow_pickle=False)
--

Gives the next object from `src`, as `work.result()`, or from any rank: `work.source_rank()`
then says which. `allow_pickle` is as in `broadcast_object`.)doc";

  static WorkPointer call(Session& session, const Arguments& in);
};

void bind_objects(pybind11::module_& module);

}  // namespace pgsdk
