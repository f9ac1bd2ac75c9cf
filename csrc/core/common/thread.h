#pragma once

#include <functional>
#include <thread>

namespace pgsdk {

// Starts a named thread that takes no signals, so that they reach the program's own threads.
// Throws SystemError. `body` must let no exception out.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace pgsdk
