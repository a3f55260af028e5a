#pragma once

#include <functional>
#include <string_view>

// Messages from ddplaunch itself. Each is one write to stderr, so lines of ranks do not mix.
namespace ddplaunch {

void log_info(std::string_view text);
void log_warning(std::string_view text);
void log_error(std::string_view text);

// Returns the exit code of `work`. If `work` throws, logs the error and returns the error's code.
int report_errors(const std::function<int()>& work);

}  // namespace ddplaunch
