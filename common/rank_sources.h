#pragma once

#include <functional>
#include <optional>

#include "common/environment.h"

// A worker's place in its job, from whichever launcher has started it.
namespace ddplaunch {

// Each call returns the initial environment of the next older ancestor, until none is left.
using Ancestry = std::function<std::optional<Variables>()>;
Ancestry own_ancestry();

// Reads the variables of torchrun (which ddplaunch also sets), Horovod, Open MPI, Slurm or PMI. If
// several groups are set, uses the group that the nearest ancestor has added. Throws a usage Error
// that names a missing or malformed variable.
RankInfo read_rank_info(const Variables& variables, const Ancestry& ancestry = {});

}  // namespace ddplaunch
