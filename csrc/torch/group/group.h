// The c10d classes, through which torch's call forms and its C++ callers reach a `Session`.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <functional>
#include <memory>

#include "torch/group/session.h"
#include "torch/util/gil.h"

namespace pgsdk {

// Calls a method of the Python group by name, with the GIL. Membership is decided there.
using Owner = std::function<pybind11::object(const char* method, const pybind11::tuple& arguments)>;

class Group final : public c10d::ProcessGroup {
 public:
  Group(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<Session> session, Owner owner);

  // Makes a backend for one of torch's own groups. It keeps `group`, which is our Python group,
  // alive.
  static c10::intrusive_ptr<c10d::Backend> as_backend(const pybind11::object& group);
  // Binds `as_backend`, and the members that callers expect because Gloo's backend has them.
  static void bind_backend(pybind11::handle group_class);

  Session& session() const { return *session_; }
  const std::shared_ptr<Session>& shared_session() const { return session_; }
  // Whether `init_process_group` or `new_group` made it. Only those give a group a description.
  bool is_torchs() const { return !getGroupDesc().empty(); }
  // Brings what torch's base classes keep up to date, after a shrink or a reconfigure.
  void follow_membership(c10::intrusive_ptr<c10d::Store> store);
  // Lists these device types, beside the CPU, as having a backend.
  void serve(const std::vector<std::string>& devices);
  int getRank() const override { return session_->membership().rank; }
  int getSize() const override { return session_->membership().size; }
  const std::string getBackendName() const override;  // NOLINT(*-const-return-type): torch's
  // torch's own versions of these refuse any backend that it does not know by name.
#ifndef C10D_BACKEND_HAS_RECONFIGURE  // Newer torch has no such method.
  void setSequenceNumberForGroup() override {}
#endif
  uint64_t getSequenceNumberForGroup() override { return session_->communicator()->issued(); }

 private:
  std::shared_ptr<Session> session_;
};

}  // namespace pgsdk
