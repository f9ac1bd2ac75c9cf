#include "torch/tensors/input_kernels.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/OpMathType.h>

#include <cstring>

#include "core/common/failure.h"
#include "torch/tensors/dtype.h"

namespace pgsdk {
namespace {

// A complex number is two of these, and conjugating it negates the second.
template <typename Real>
LocalWork::Kernel multiply_by_turns(double even, double odd) {
  return [=](std::byte* out, std::span<const std::byte* const> in, size_t bytes) {
    using Wide = at::opmath_type<Real>;
    for (size_t i = 0; i < bytes / sizeof(Real); ++i) {
      Real value{};
      std::memcpy(&value, in[0] + (i * sizeof(Real)), sizeof(Real));
      if constexpr (std::is_integral_v<Real>) {
        value = static_cast<Real>(0 - static_cast<uint64_t>(value));
      } else {
        value = static_cast<Real>(static_cast<Wide>(value) * static_cast<Wide>(i % 2 ? odd : even));
      }
      std::memcpy(out + (i * sizeof(Real)), &value, sizeof(Real));
    }
  };
}

}  // namespace

LocalWork::Kernel resolving_kernel(const at::Tensor& tensor, double factor) {
  const double real = tensor.is_neg() ? -factor : factor;
  const double imaginary = tensor.is_conj() ? -real : real;
  const at::ScalarType type = c10::toRealValueType(tensor.scalar_type());
  try {
    return AT_DISPATCH_V2(type, "resolve",
                          AT_WRAP([&] { return multiply_by_turns<scalar_t>(real, imaginary); }),
                          AT_EXPAND(AT_ALL_TYPES), at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn,
                          at::kFloat8_e5m2, at::kFloat8_e4m3fnuz, at::kFloat8_e5m2fnuz);
  } catch (const c10::Error&) {
    refuse("a tensor of " + std::string(dtype_of(type).name) + " cannot be negated or scaled.");
  }
}

}  // namespace pgsdk
