// Errors from system calls. If a resource limit caused one, its message names that limit.
#pragma once

#include <exception>
#include <string>
#include <system_error>

namespace pgsdk {

class SystemError : public std::system_error {
 public:
  // `doing` is what failed, such as "making a socket".
  SystemError(int error, const std::string& doing);

  const char* what() const noexcept override { return text_.what(); }

 private:
  std::runtime_error text_;  // It is not a string, as copying an exception must not throw.
};

// Throws SystemError from errno if `result` is negative.
int checked(int result, const char* doing);
// Whether `error` says that descriptors, memory or threads have run out.
bool is_exhaustion(int error);
// The message for `error`. If a resource has run out, it also names the limit to look at.
std::string describe_errno(int error);
// The message of any exception. A failed allocation gets that of ENOMEM.
std::string describe_exception(const std::exception& error);

}  // namespace pgsdk
