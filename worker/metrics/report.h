#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

// The printed line of metrics: its values, its text, and when the next line is due.
namespace ddplaunch {

using Means = std::map<std::string, double>;

// One rank's means, each with the weight that it has among the ranks.
using WeightedMeans = std::map<std::string, std::pair<double, double>>;

// Averages each name over the ranks that sent it.
Means merge_means(const std::vector<WeightedMeans>& of_ranks);

// Each is like "loss 2.0137", and is safe for a terminal whatever its name is.
std::vector<std::string> describe_means(const Means& means);
std::string format_report(std::int64_t step, const Means& means);

// A round step that is about two seconds after `step`, given how long the last steps took.
std::int64_t next_report_step(std::int64_t step, std::int64_t steps_taken,
                              std::chrono::duration<double> time_taken);

}  // namespace ddplaunch
