#pragma once

#include <functional>
#include <optional>

#include "common/environment.h"

// A worker's place in its job, from whichever launcher has started it.
namespace ddplaunch {

// Each call gives the variables that the next older ancestor began with, until there is none.
using Ancestry = std::function<std::optional<Variables>()>;
Ancestry own_ancestry();

// Knows our variables, which are torchrun's, and those of Horovod, Open MPI, Slurm and PMI. Where
// there are several sets, it takes the one that the nearest ancestor has added. Throws a usage
// Error that names a missing or malformed variable.
RankInfo read_rank_info(const Variables& variables, const Ancestry& ancestry = {});

}  // namespace ddplaunch
