#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <vector>

#include "core/fault/agreement.h"
#include "core/memory/array.h"
#include "torch/util/call_options.h"
#include "torch/util/outcome.h"
#include "torch/util/storage_pins.h"

namespace pgsdk {

const DType& dtype_of(at::ScalarType type);
// Refuses a tensor that is not dense, or has no memory of its own.
void check_plain_memory(const at::Tensor& tensor);
[[noreturn]] void refuse_two_devices(at::Device first, at::Device second);
[[noreturn]] void refuse_unresolved_output();

// Shows an operation's tensors to the core, refusing those that it cannot take, and keeps their
// memory alive for as long as the operation is.
class Tensors final : public Attachment {
 public:
  // One that is conjugated, negated or has a factor is staged, in the operation's turn.
  Array input(const at::Tensor& tensor, std::optional<double> factor = std::nullopt);
  Array output(const at::Tensor& tensor);
  Arrays inputs(at::TensorList tensors, std::optional<double> factor = std::nullopt);
  Arrays outputs(at::TensorList tensors);
  // Multiplies outputs where they lie, in the operation's turn.
  void scale(at::TensorList tensors, double factor);
  void add_copies(const Staged& staged);

  // Whether its bytes lie side by side in CPU memory, and mean just what they say.
  static bool is_plain(const at::Tensor& tensor);
  // Whether `tensor` can take the place of the one that `array` was made for.
  static bool fits(const Array& array, const at::Tensor& tensor);
  // Points the arrays at tensors that fit them. False if each lies where the last one did.
  bool rebind(const Sides& sides, at::TensorList outputs, at::TensorList inputs);
  // Once the operation has ended.
  void release() {
    outputs_.clear();
    storages_.clear();
  }

  // Whether the tensor still has the memory that `array` was made for.
  static bool still_backs(const at::Tensor& tensor, const Array& array);

  // An output that the outcome writes.
  void add_result(const at::Tensor& tensor) { outputs_.push_back(tensor); }

  std::vector<at::Tensor> results() const { return {outputs_.begin(), outputs_.end()}; }
  // Completes the future, the first time that it is called.
  void notify(const SharedFailure& failure) override;
  void pin() override;
  bool unpin() noexcept override;

  // The operation takes these two over.
  std::unique_ptr<LocalWork> before;
  std::unique_ptr<LocalWork> after;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  const Vote* vote = nullptr;  // if set, the result is its flag
  std::unique_ptr<Outcome> outcome;

 private:
  Array view(const at::Tensor& tensor);
  Array written_view(const at::Tensor& tensor);
  bool bind(Array& array, const at::Tensor& tensor);

  // The storages too, as `tensor.data = ...` would free the memory under a pending operation.
  c10::SmallVector<c10::Storage, 2> storages_;
  c10::SmallVector<Pin, 2> pins_;
  c10::SmallVector<at::Tensor, 1> outputs_;
  std::atomic<bool> notified_ = false;
};

}  // namespace pgsdk
