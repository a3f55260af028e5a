#pragma once

#include <functional>
#include <string>

// Stacks as text, with a frame on each line and the innermost first.
namespace ddplaunch {

// Where the exception that is being handled was thrown, on whichever thread.
std::string stack_of_current_exception();

// From now on, `post` gets the stack of each thread that crashes or gets proto::kStackSignal. After
// a crash the process then dies as usual. Call this once, on the main thread.
void watch_stacks(std::function<void(const std::string& stack, bool crashed)> post);

}  // namespace ddplaunch
