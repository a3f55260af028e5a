#pragma once

#include <string_view>

namespace ddplaunch {

// A file of the source tree, by its path there. CMake compiles them in.
std::string_view embedded_file(std::string_view path);

}  // namespace ddplaunch
