#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <cstdint>
#include <string_view>

namespace ddplaunch {

// Counts NaN and infinity among values in host memory. It is 0 for integers and for 8-bit types.
// isfinite() would take four passes, and allocate for each.
std::int64_t count_non_finite(std::string_view bytes, c10::ScalarType dtype);

}  // namespace ddplaunch
