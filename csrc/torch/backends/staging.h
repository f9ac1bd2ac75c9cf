#pragma once

#include "torch/backends/adapter.h"

namespace pgsdk::backends {

// Turns a call's tensors, whatever their layouts, into the flat ones of its steps.
//
// A backend in host memory gets private copies, so that the caller's tensors are written only after
// success, even if it hangs or fails. A backend on a device gets a contiguous tensor as it is.
class Staging {
 public:
  Staging(const Call& call, int rank, int size, bool on_device, TimePoint deadline);

  const std::vector<Step>& steps() const { return steps_; }
  // On a device, these queue their copies on the current stream.
  void copy_in() const;
  void copy_out();  // It then lets go of the caller's tensors.

 private:
  struct Copy {
    at::Tensor theirs;
    at::Tensor ours;
  };
  enum class Use : uint8_t { kRead, kWrite, kUpdate, kScratch };

  void add_in_place(const Call& call, Step step, int rank);
  at::Tensor flatten(at::TensorList tensors, const at::Tensor& sample, Use use);
  Side wide(at::TensorList tensors, const at::Tensor& sample, Use use,
            std::span<const int64_t> row_splits = {});

  int size_;
  bool on_device_;
  at::Tensor factor_;
  std::vector<Step> steps_;
  std::vector<Copy> copies_in_;
  std::vector<Copy> copies_out_;
};

}  // namespace pgsdk::backends
