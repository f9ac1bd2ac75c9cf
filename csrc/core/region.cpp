#include "core/region.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <new>

namespace pgsdk {
namespace {

// Sealed, as a file that could shrink would let this process crash its peers.
Descriptor sealed_file(size_t bytes) {
  Descriptor file(checked(memfd_create("pgsdk-tensors", MFD_CLOEXEC | MFD_ALLOW_SEALING),
                          "making shared memory"));
  checked(fchmod(file.get(), S_IRUSR | S_IWUSR), "protecting shared memory");
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)), "sizing shared memory");
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL),
          "sealing shared memory");
  return file;
}

}  // namespace

uint64_t random_id() {
  uint64_t id = 0;
  checked(static_cast<int>(getrandom(&id, sizeof(id), 0)), "naming shared memory");
  return id | 1U;
}

Region::Region(size_t bytes)
    : id_(random_id()),
      file_(sealed_file(bytes)),
      mapping_(file_.get(), bytes, Mapping::Use::kOwnTensors) {
  new (base()) RegionHeader{id_, false};
}

// Peers may keep the file mapped for a while, so its pages are given back here.
Region::~Region() {
  if (inherited()) return;
  reinterpret_cast<RegionHeader*>(base())->retired = true;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, kHeaderBytes,
            static_cast<off_t>(bytes() - kHeaderBytes));
}

}  // namespace pgsdk
