#pragma once

#include "launcher/cli/flag_set.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// How many ranks to start, and where. `ddplaunch check` has these flags too.
void add_placement_flags(FlagSet& flags, CommandLine& line, const char* nproc_help);

// The other placement flags, and the flags for supervision and output.
void add_launch_flags(FlagSet& flags, CommandLine& line);

// torchrun's flags that are about Python, or about torchrun's own internals.
void add_torchrun_flags(FlagSet& flags, CommandLine& line);

}  // namespace ddplaunch
