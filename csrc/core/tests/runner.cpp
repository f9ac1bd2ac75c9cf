#include "core/tests/runner.h"

#include <sys/time.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

extern "C" [[gnu::weak]] void __sanitizer_set_death_callback(void (*callback)());

namespace pgsdk::test {
namespace {

// For each seed. On a busy host a test gets little of the CPU, so the clock only ends one that
// sleeps.
constexpr itimerval kCpuLimit{{}, {120, 0}};
constexpr unsigned kSecondsOnTheClock = 900;

struct Test {
  const char* name;
  int seeds;
  void (*body)(Random&);
};

enum Outcome : uint8_t { kPassed, kFailed, kSkipped };

struct Skip {
  const char* reason;
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

// Written ahead of time, as a signal handler cannot format.
std::array<char, 256> replay;

void print_replay() {
  if (write(STDOUT_FILENO, replay.data(), std::strlen(replay.data())) < 0) _exit(1);
}

void report_fatal_signals() {
  const auto handler = [](int number) {
    print_replay();
    std::signal(number, SIG_DFL);
    std::raise(number);
  };
  for (const int number : {SIGALRM, SIGPROF, SIGABRT}) std::signal(number, handler);
  if (__sanitizer_set_death_callback != nullptr) {
    return __sanitizer_set_death_callback(print_replay);
  }
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) std::signal(number, handler);
}

double setting(const char* name, double otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atof(value) : otherwise;
}

Outcome run(const Test& test) {
  const long only = std::lround(setting("PGSDK_TEST_SEED", -1));
  const double scale = test.seeds > 1 ? setting("PGSDK_TEST_SCALE", 1) : 1;
  const long end = only >= 0 ? only + 1 : std::max(1L, std::lround(test.seeds * scale));
  for (long seed = std::max(0L, only); seed < end; ++seed) {
    std::snprintf(replay.data(), replay.size(),
                  "FAILED. Replay with PGSDK_TEST_FILTER=%s PGSDK_TEST_SEED=%ld\n", test.name,
                  seed);
    setitimer(ITIMER_PROF, &kCpuLimit, nullptr);
    alarm(kSecondsOnTheClock);
    try {
      Random random(seed);
      test.body(random);
    } catch (const Skip& skip) {
      std::printf("skipped %s: %s\n", test.name, skip.reason);
      return kSkipped;
    } catch (const std::exception& error) {
      std::printf("%s\n", error.what());
      print_replay();
      return kFailed;
    }
  }
  std::printf("ok %s\n", test.name);
  return kPassed;
}

}  // namespace

bool add_test(const char* name, int seeds, void (*body)(Random&)) {
  tests().push_back({name, seeds, body});
  return true;
}

void skip_test(const char* reason) { throw Skip{reason}; }

void fail_check(const char* file, int line, const char* condition, const std::string& detail) {
  throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": expected " +
                         condition + (detail.empty() ? "" : "\n" + detail));
}

}  // namespace pgsdk::test

int main() {
  using namespace pgsdk::test;
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  report_fatal_signals();
  const char* filter = std::getenv("PGSDK_TEST_FILTER");
  std::array<int, 3> counts{};
  for (const Test& test : tests()) {
    if (filter == nullptr || std::strstr(test.name, filter)) ++counts[run(test)];
  }
  const auto [passed, failed, skipped] = counts;
  std::printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
  return failed > 0 || passed == 0 ? 1 : 0;
}
