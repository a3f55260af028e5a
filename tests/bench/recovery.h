#pragma once

#include <ddplaunch/ddplaunch.h>

#include <filesystem>

// Trains `transformer` until it is killed, and prints a line at first and after each step, as
// peer_recovery.py does. The line also has the seconds spent in ctx.step, and now and then a digest
// of the weights.
[[noreturn]] void train_until_killed(ddplaunch::Context& ctx,
                                     const std::filesystem::path& directory);
