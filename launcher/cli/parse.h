#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// `words` leaves out our own name, and flags win over `environment`. Returns nothing after
// printing the help, the version or completions. Throws a usage Error.
std::optional<CommandLine> parse_command_line(std::vector<std::string> words,
                                              const Variables& environment);

}  // namespace ddplaunch
