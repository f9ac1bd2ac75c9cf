#include "core/memory/sealed_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace pgsdk {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

}  // namespace

Descriptor make_sealed_file(const char* label, size_t bytes) {
  const char* const what = "making shared memory";
  const auto no_fork = hold_off_fork();
  Descriptor file(checked(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), what));
  checked(fchmod(file.get(), S_IRUSR | S_IWUSR), what);
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)), what);
  checked(fcntl(file.get(), F_ADD_SEALS, kSeals), what);
  return file;
}

bool is_sealed(const Descriptor& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  return seals >= 0 && (seals & kSeals) == kSeals;
}

}  // namespace pgsdk
