#pragma once

#include <ddplaunch/detail/export.h>

namespace ddplaunch::detail {

// The main() of ddplaunch-worker. Returns the exit code, unless a failure ends the process first.
DDPLAUNCH_API int run_worker(int argc, char** argv);

}  // namespace ddplaunch::detail
