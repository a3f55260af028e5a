#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "common/environment.h"
#include "worker/metrics/report.h"

namespace ddplaunch {

// Appends to a folder's metrics.jsonl, and writes a TensorBoard file beside it. If that fails, it
// warns once and the job goes on.
class MetricFiles {
 public:
  MetricFiles(std::filesystem::path directory, const RankInfo& info, std::string run_id)
      : directory_(std::move(directory)),
        attempt_(info.restart_count),
        run_id_(std::move(run_id)) {}

  // What earlier runs have logged after this step is out of date.
  void resume_at(std::int64_t step);
  void add(std::int64_t step, const Means& means);

 private:
  void open(double time);

  std::filesystem::path directory_;
  int attempt_;
  std::string run_id_;
  std::int64_t first_step_ = 0;
  std::ofstream lines_;
  std::ofstream events_;
  bool has_warned_ = false;
};

}  // namespace ddplaunch
