#pragma once

#include <cstdint>
#include <string>

#include "worker/metrics/report.h"

// The bytes of TensorBoard's event files. Times are in seconds since 1970.
namespace ddplaunch::tensorboard {

// It also has TensorBoard drop what earlier files hold from `first_step` on.
std::string file_head(double time, std::int64_t first_step);
std::string scalars(double time, std::int64_t step, const Means& means);

}  // namespace ddplaunch::tensorboard
