#pragma once

#include <string_view>

namespace ddplaunch {

// The content of a file that CMake has compiled in, by its path in the source tree.
std::string_view embedded_file(std::string_view path);

}  // namespace ddplaunch
