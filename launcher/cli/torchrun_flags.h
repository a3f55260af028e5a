#pragma once

#include "launcher/cli/flag_set.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// Those that are about Python, or about torchrun's own workings.
void add_torchrun_flags(FlagSet& flags, CommandLine& line);

}  // namespace ddplaunch
