#pragma once

namespace ddplaunch {

// Prints on stderr how to attach to this process, and blocks until a debugger attaches.
void await_debugger();

}  // namespace ddplaunch
