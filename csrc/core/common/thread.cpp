#include "core/common/thread.h"

#include <pthread.h>

#include <csignal>
#include <utility>

#include "core/common/resources.h"

namespace pgsdk {

std::thread start_thread(const char* name, std::function<void()> body) try {
  return std::thread([name, body = std::move(body)] {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
} catch (const std::system_error& error) {
  throw SystemError(error.code().value(), "starting a thread");
}

}  // namespace pgsdk
