#pragma once

#include <optional>
#include <string>

#include "launcher/supervisor/outcome.h"

namespace ddplaunch {

// Why the attempt ended, in one sentence that starts with the rank at fault, if there is one.
// Nothing if it succeeded.
std::optional<std::string> headline(const Outcome& outcome, const std::string& host);

// The headline, with the stack, the rank's last stderr lines and how the other ranks ended. Nothing
// if the attempt succeeded, or was stopped because nobody read its output.
std::optional<std::string> summarize(const Outcome& outcome, const std::string& host);

// For a job that ends because of the launchers, not because of a rank.
proto::Ending ending_without_ranks(int code, const std::string& reason);

}  // namespace ddplaunch
