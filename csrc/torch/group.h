// The c10d classes, through which torch's own call forms and its C++ callers reach a session.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <memory>

#include "torch/session.h"

namespace pgsdk {

class Group final : public c10d::ProcessGroup {
 public:
  Group(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<Session> session);

  Session& session() const { return *session_; }
  const std::string getBackendName() const override;  // NOLINT(*-const-return-type): torch's

 private:
  std::shared_ptr<Session> session_;
};

}  // namespace pgsdk
