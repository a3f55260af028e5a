#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

// The line of metrics: what each rank sends for it, how it reads, and when the next is due.
namespace ddplaunch {

using Means = std::map<std::string, double>;

std::string encode_means(const Means& means);
// Averages each name over the ranks that sent it.
Means merge_means(const std::vector<std::string>& encoded);

// Each as in "loss 2.0137", fit for a terminal whatever its name is.
std::vector<std::string> describe_means(const Means& means);
std::string format_report(std::int64_t step, const Means& means);

// A round step that is about two seconds after `step`, given how long the last steps took.
std::int64_t next_report_step(std::int64_t step, std::int64_t steps_taken,
                              std::chrono::duration<double> time_taken);

}  // namespace ddplaunch
