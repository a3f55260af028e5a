#pragma once

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "common/environment.h"

namespace ddplaunch {

// Collective. A prefix for keys that no earlier attempt has used. torchrun's store outlives a
// restart, with the old keys in it, and its nodes may count their restarts differently.
std::string agree_on_fresh_prefix(c10d::Store& store, const RankInfo& info,
                                  std::chrono::milliseconds timeout);

}  // namespace ddplaunch
