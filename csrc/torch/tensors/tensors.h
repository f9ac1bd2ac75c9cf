#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <vector>

#include "core/fault/agreement.h"
#include "core/memory/array.h"
#include "torch/tensors/call.h"
#include "torch/tensors/dtype.h"
#include "torch/tensors/result_builder.h"
#include "torch/tensors/storage_pins.h"

namespace pgsdk {

// Refuses a tensor that is not dense, or has no memory of its own.
void check_plain_memory(const at::Tensor& tensor);
[[noreturn]] void refuse_two_devices(at::Device first, at::Device second);
[[noreturn]] void refuse_unresolved_output();

// Turns an operation's tensors into the core's arrays, and refuses those that the core cannot take.
// It keeps their memory alive for as long as the operation is.
class Tensors final : public Attachment {
 public:
  // An input that is conjugated or negated, or that has a factor, is copied in the operation's
  // turn.
  Array input(const at::Tensor& tensor) { return scaled_input(tensor, factor); }
  Array output(const at::Tensor& tensor);
  // Multiplies outputs where they lie, in the operation's turn.
  void scale(at::TensorList tensors, double by);
  void add_copies(const Staged& staged);

  // Whether it is a contiguous CPU tensor whose memory holds its values as they are.
  static bool is_plain(const at::Tensor& tensor);
  // Whether `tensor` can take the place of the one that `array` was made for.
  static bool fits(const Array& array, const at::Tensor& tensor);
  // Points the arrays at tensors that fit them. Returns false if no array has moved.
  bool rebind(const Sides& sides, at::TensorList outputs, at::TensorList inputs);
  // Drops the tensors, once the operation has ended.
  void release() {
    outputs_.clear();
    storages_.clear();
  }

  // Whether the tensor still has the memory that `array` was made for.
  static bool still_backs(const at::Tensor& tensor, const Array& array);

  // Adds an output that the result builder writes.
  void add_result(const at::Tensor& tensor) { outputs_.push_back(tensor); }

  std::vector<at::Tensor> results() const { return {outputs_.begin(), outputs_.end()}; }
  // Completes the future, the first time that it is called.
  void notify(const SharedFailure& failure) override;
  void pin() override;
  bool unpin() noexcept override;

  std::optional<double> factor;  // What the inputs are multiplied by.
  // The operation takes these two over.
  std::unique_ptr<LocalWork> before;
  std::unique_ptr<LocalWork> after;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  const Vote* vote = nullptr;  // If set, the result is its flag.
  std::unique_ptr<ResultBuilder> builder;

 private:
  Array scaled_input(const at::Tensor& tensor, std::optional<double> by);
  Array view(const at::Tensor& tensor);
  Array written_view(const at::Tensor& tensor);
  bool bind(Array& array, const at::Tensor& tensor);

  // The storages are kept too, as `tensor.data = ...` would free the memory under a pending
  // operation.
  c10::SmallVector<c10::Storage, 2> storages_;
  c10::SmallVector<Pin, 2> pins_;
  c10::SmallVector<at::Tensor, 1> outputs_;
  std::atomic<bool> notified_ = false;
};

}  // namespace pgsdk
