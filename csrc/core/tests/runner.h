// A tiny test runner, in which a seed decides all that is random.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace pgsdk::test {

// SplitMix64. The standard distributions would replay differently on each C++ library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() {
    uint64_t value = state_ += 0x9e3779b97f4a7c15ULL;
    value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9ULL;
    value = (value ^ (value >> 27U)) * 0x94d049bb133111ebULL;
    return value ^ (value >> 31U);
  }
  int below(size_t limit) { return static_cast<int>(bits() % limit); }
  int between(int least, int most) { return least + below(most - least + 1); }
  bool one_in(int count) { return below(count) == 0; }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[below(i)]);
  }

 private:
  uint64_t state_;
};

bool add_test(const char* name, int seeds, void (*body)(Random&));
[[noreturn]] void skip_test(const char* reason);
// Ends the test; or the program, if called on another thread.
[[noreturn]] void fail_check(const char* file, int line, const char* condition,
                             const std::string& detail = {});

}  // namespace pgsdk::test

// Runs once for each seed, with `random` in scope. A test with one seed is not scaled.
#define TEST(name, seeds)                                          \
  void name(Random& random);                                       \
  const bool name##_is_added = test::add_test(#name, seeds, name); \
  void name([[maybe_unused]] Random& random)

// An optional second argument is a string that is shown on failure.
#define CHECK(condition, ...) \
  ((condition) ? void() : fail_check(__FILE__, __LINE__, #condition __VA_OPT__(, ) __VA_ARGS__))
