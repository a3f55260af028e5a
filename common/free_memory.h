#pragma once

#include <cstdint>
#include <filesystem>

namespace ddplaunch {

// The bytes that this process can still take, if `reserve` (a fraction) of the host's memory and of
// each of its cgroups' limits must stay free. Negative if less than that is free already. Cached
// files count as free. `root` is where /proc and /sys are.
std::int64_t spare_memory(double reserve, const std::filesystem::path& root = "/");

}  // namespace ddplaunch
