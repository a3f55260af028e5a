#pragma once

#include <ddplaunch/detail/export.h>

namespace ddplaunch::detail {

// All of ddplaunch-worker. Returns 0, or ends the process with another code.
DDPLAUNCH_API int run_worker(int argc, char** argv);

}  // namespace ddplaunch::detail
