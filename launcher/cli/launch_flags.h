#pragma once

#include "launcher/cli/flag_set.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// How many ranks to start, and where. `ddplaunch check` has these too.
void add_placement_flags(FlagSet& flags, CommandLine& line, const char* nproc_help);

// All other flags of a launch but those of torchrun_flags.h.
void add_launch_flags(FlagSet& flags, CommandLine& line);

}  // namespace ddplaunch
