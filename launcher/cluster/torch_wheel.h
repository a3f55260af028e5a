#pragma once

#include <optional>

#include "common/error.h"

namespace ddplaunch {

// After pip install, the worker loads the torch beside it, which pip may since have replaced. The
// loader would then name only a missing symbol. Empty if all is well, and in other installations.
std::optional<Error> torch_wheel_problem();

}  // namespace ddplaunch
