#include "core/common/resources.h"

#include <sys/resource.h>

#include <cerrno>
#include <new>

namespace pgsdk {
namespace {

std::string limit_behind(int error) {
  if (error == ENFILE) return "see sysctl fs.file-max, as ulimit -n is not the limit reached";
  if (error == ENOMEM) return "see ulimit -v, the cgroup's memory.max and sysctl vm.max_map_count";
  if (error == EAGAIN) return "see ulimit -u, the cgroup's pids.max, and ulimit -v for its stack";
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return "this process's limit on descriptors is " + std::to_string(limit.rlim_cur) +
         ": see ulimit -n";
}

}  // namespace

SystemError::SystemError(int error, const std::string& doing)
    : std::system_error(error, std::generic_category()),
      text_(doing + ": " + describe_errno(error)) {}

int checked(int result, const char* doing) {
  if (result < 0) throw SystemError(errno, doing);
  return result;
}

bool is_exhaustion(int error) {
  return error == EMFILE || error == ENFILE || error == ENOMEM || error == EAGAIN;
}

std::string describe_errno(int error) {
  const std::string words = std::generic_category().message(error);
  return is_exhaustion(error) ? words + " (" + limit_behind(error) + ")" : words;
}

std::string describe_exception(const std::exception& error) {
  const bool allocation = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return allocation ? describe_errno(ENOMEM) : error.what();
}

}  // namespace pgsdk
