#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Values as people type them. `source` names the flag or variable, for the usage Error.
namespace ddplaunch {

// Without surrounding white space, and in lower case.
std::string normalized(std::string_view text);

// The entries between commas or white space. None is empty.
std::vector<std::string> split_list(std::string_view text);

// Accepts 1, true, yes and on, and 0, false, no and off.
bool parse_switch(std::string_view text, std::string_view source);

// Returns the index of `text` in `names`.
std::size_t parse_choice(std::string_view text, std::string_view source,
                         const std::vector<std::string_view>& names);

int parse_integer(std::string_view text, std::string_view source, int min, int max);

// Accepts 90, 90s, 1.5m, 250ms, 1h30m, 2d and 03:55:00, from a millisecond to a year.
std::chrono::milliseconds parse_duration(std::string_view text, std::string_view source);

// Like parse_duration(), but returns zero for 0, off and never.
std::chrono::milliseconds parse_duration_or_zero(std::string_view text, std::string_view source);

// Accepts TERM, sigterm and 15.
int parse_signal(std::string_view text, std::string_view source);
std::string signal_name(int signal);

// As in 250ms, 45s and 1h30m.
std::string format_duration(std::chrono::milliseconds duration);

// As in 512 B, 1.5 KiB and 140 MiB.
std::string format_bytes(std::int64_t bytes);

}  // namespace ddplaunch
