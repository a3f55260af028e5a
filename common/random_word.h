#pragma once

#include <fmt/format.h>

#include <random>
#include <string>

namespace ddplaunch {

// Sixteen hexadecimal digits that no other process will draw.
inline std::string random_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace ddplaunch
