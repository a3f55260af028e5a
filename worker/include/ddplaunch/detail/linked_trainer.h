#pragma once

#include <ddplaunch/detail/export.h>

namespace ddplaunch {
class Context;

namespace detail {

// The main() of a trainer that is an executable. Its signature never changes, because this is the
// function that refuses a trainer of another version.
DDPLAUNCH_API int run_linked_trainer(int (*train)(Context&), char** argv);

}  // namespace detail
}  // namespace ddplaunch
