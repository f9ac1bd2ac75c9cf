// The inner loops of reductions, compiled once for each instruction set.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/common/limits.h"
#include "core/reduce/instruction_set.h"
#include "core/reduce/narrow_float.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// Promises the vectorizer that an output either is an input or lies apart from it.
#ifdef __clang__
#define PGSDK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define PGSDK_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace pgsdk::kernels {

template <typename T>
[[gnu::always_inline]] inline T load(const std::byte* values, size_t index) {
  T value;
  std::memcpy(&value, values + (index * sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
[[gnu::always_inline]] inline void store(std::byte* values, size_t index, T value) {
  std::memcpy(values + (index * sizeof(T)), &value, sizeof(T));
}

template <typename T>
struct Complex {
  T real;
  T imaginary;
};

// Integers are added and multiplied unsigned, so that overflow wraps as it does in torch.
inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kMultiply = []<typename T>(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return 1U * a * b;
  } else if constexpr (std::is_floating_point_v<T>) {
    return a * b;
  } else {
    return T{(a.real * b.real) - (a.imaginary * b.imaginary),
             (a.real * b.imaginary) + (a.imaginary * b.real)};
  }
};
// NOLINTBEGIN(misc-redundant-expression): `a != a` keeps a NaN in either place.
inline constexpr auto kLeast = [](auto a, auto b) { return ((a <= b) | (a != a)) ? a : b; };
inline constexpr auto kGreatest = [](auto a, auto b) { return ((a >= b) | (a != a)) ? a : b; };
// NOLINTEND(misc-redundant-expression)
inline constexpr auto kAnd = [](auto a, auto b) { return a & b; };
inline constexpr auto kOr = [](auto a, auto b) { return a | b; };
inline constexpr auto kXor = [](auto a, auto b) { return a ^ b; };

template <typename T, const auto& kFunction>
struct Combine {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* a, const std::byte* b,
                                         size_t bytes) {
    const size_t count = bytes / sizeof(T);
    PGSDK_INDEPENDENT
    for (size_t i = 0; i < count; ++i) {
      store(out, i, static_cast<T>(kFunction(load<T>(a, i), load<T>(b, i))));
    }
  }
};

// Operands come from another core or from memory, so they are prefetched. The distance was set by a
// bare loop between two processes.
[[gnu::always_inline]] inline void prefetch(const std::byte* a, const std::byte* b) {
  __builtin_prefetch(a + kKiB);
  __builtin_prefetch(b + kKiB);
}

// A combining loop that prefetches. It doubles the code, so only the common sums have one.
template <typename Loop>
struct Ahead {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* a, const std::byte* b,
                                         size_t bytes) {
    // GCC unrolls a shorter block whole, and then does not vectorize it.
    constexpr size_t kBlock = 4 * kCacheLine;
    size_t at = 0;
    for (; at + kBlock <= bytes; at += kBlock) {
      for (size_t line = 0; line < kBlock; line += kCacheLine)
        prefetch(a + at + line, b + at + line);
      Loop::run(out + at, a + at, b + at, kBlock);
    }
    Loop::run(out + at, a + at, b + at, bytes - at);
  }
};

template <typename T>
struct Divide {
  [[gnu::always_inline]] static void run(std::byte* values, size_t bytes, double divisor) {
    const size_t count = bytes / sizeof(T);
    const auto by = static_cast<T>(divisor);
    // The reciprocal of a power of two is exact, and multiplying is faster.
    if (std::bit_cast<uint64_t>(divisor) << 12U == 0) {
      for (size_t i = 0; i < count; ++i) store(values, i, load<T>(values, i) * (1 / by));
    } else {
      for (size_t i = 0; i < count; ++i) store(values, i, load<T>(values, i) / by);
    }
  }
};

// Rounds toward zero, as NCCL does.
template <typename T>
void divide_integers(std::byte* values, size_t bytes, double divisor) {
  const auto by = static_cast<std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>(divisor);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    store(values, i, static_cast<T>(load<T>(values, i) / by));
  }
}

template <typename Format>
struct Widen {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* in, size_t count) {
    PGSDK_INDEPENDENT
    for (size_t i = 0; i < count; ++i) {
      store(out, i, Format::widen(load<typename Format::Bits>(in, i)));
    }
  }
};

template <typename Format>
struct Narrow {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* in, size_t count) {
    PGSDK_INDEPENDENT
    for (size_t i = 0; i < count; ++i) store(out, i, Format::narrow(load<float>(in, i)));
  }
};

// Takes two at a time, as halves of 32 bits, so that no vector has to be unpacked.
struct AddBfloat16 {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* a, const std::byte* b,
                                         size_t bytes) {
    const auto sum = [](uint32_t x, uint32_t y) __attribute__((always_inline)) {
      return Bfloat16::rounded(std::bit_cast<float>(x) + std::bit_cast<float>(y));
    };
    constexpr uint32_t kHigh = 0xffff0000U;
    PGSDK_INDEPENDENT
    for (size_t i = 0; i < bytes / 4; ++i) {
      const auto x = load<uint32_t>(a, i);
      const auto y = load<uint32_t>(b, i);
      store(out, i, (sum(x & kHigh, y & kHigh) & kHigh) | (sum(x << 16U, y << 16U) >> 16U));
    }
    if (bytes % 4 == 0) return;
    const size_t last = (bytes / 2) - 1;
    const float odd =
        Bfloat16::widen(load<uint16_t>(a, last)) + Bfloat16::widen(load<uint16_t>(b, last));
    store(out, last, Bfloat16::narrow(odd));
  }
};

// SSE2 on x86-64, NEON on AArch64.
template <typename Loop, typename... Args>
void baseline(Args... args) {
  Loop::run(args...);
}

#ifdef __x86_64__
template <typename Loop, typename... Args>
[[gnu::target("avx2")]] void avx2(Args... args) {
  Loop::run(args...);
}

template <typename Loop, typename... Args>
[[gnu::target("avx512f,avx512bw,avx512vl,avx512dq")]] void avx512(Args... args) {
  Loop::run(args...);
}

[[gnu::target("avx2,f16c")]] inline void widen_f16c(std::byte* out, const std::byte* in,
                                                    size_t count) {
  for (; count >= 8; count -= 8, in += 16, out += 32) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in));
    _mm256_storeu_ps(reinterpret_cast<float*>(out), _mm256_cvtph_ps(halves));
  }
  Widen<Float16>::run(out, in, count);
}

[[gnu::target("avx2,f16c")]] inline void narrow_f16c(std::byte* out, const std::byte* in,
                                                     size_t count) {
  for (; count >= 8; count -= 8, in += 32, out += 16) {
    const __m256 floats = _mm256_loadu_ps(reinterpret_cast<const float*>(in));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out),
                     _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
  Narrow<Float16>::run(out, in, count);
}

[[gnu::target("avx2,f16c")]] inline void add_f16c(std::byte* out, const std::byte* a,
                                                  const std::byte* b, size_t bytes) {
  size_t at = 0;
  for (; at + 16 <= bytes; at += 16) {
    if (at % kCacheLine == 0) prefetch(a + at, b + at);
    const __m256 sum = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(a + at))) +
                       _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(b + at)));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + at),
                     _mm256_cvtps_ph(sum, _MM_FROUND_TO_NEAREST_INT));
  }
  for (size_t i = at / 2; i < bytes / 2; ++i) {
    store(out, i,
          Float16::narrow(Float16::widen(load<uint16_t>(a, i)) +
                          Float16::widen(load<uint16_t>(b, i))));
  }
}

[[gnu::target("avx512f,avx2,f16c")]] inline void add_f16_avx512(std::byte* out, const std::byte* a,
                                                                const std::byte* b, size_t bytes) {
  size_t at = 0;
  for (; at + 32 <= bytes; at += 32) {
    if (at % kCacheLine == 0) prefetch(a + at, b + at);
    // Masked, as GCC 12 warns about the plain forms.
    const __m512 sum =
        _mm512_maskz_cvtph_ps(0xffff,
                              _mm256_loadu_si256(reinterpret_cast<const __m256i*>(a + at))) +
        _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(b + at)));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at),
                        _mm512_maskz_cvtps_ph(0xffff, sum, _MM_FROUND_TO_NEAREST_INT));
  }
  add_f16c(out + at, a + at, b + at, bytes - at);
}
#endif

template <typename Function, typename Loop>
Function compiled([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return &avx512<Loop>;
  if (set == InstructionSet::kAvx2) return &avx2<Loop>;
#endif
  return &baseline<Loop>;
}

}  // namespace pgsdk::kernels
