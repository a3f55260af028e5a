#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/environment.h"
#include "common/file_descriptor.h"
#include "common/record_buffer.h"
#include "worker/metrics/report.h"

namespace ddplaunch {

// Appends to a folder's metrics.jsonl, and writes a TensorBoard file beside it. If that fails, it
// warns once, and tries again with each later line.
class MetricFiles {
 public:
  MetricFiles(std::filesystem::path directory, const RankInfo& info, std::string run_id)
      : directory_(std::move(directory)),
        attempt_(info.restart_count),
        run_id_(std::move(run_id)) {}
  MetricFiles(const MetricFiles&) = delete;
  MetricFiles& operator=(const MetricFiles&) = delete;
  ~MetricFiles();

  // What earlier runs have logged after this step is out of date.
  void resume_at(std::int64_t step);
  void add(std::int64_t step, const Means& means);

 private:
  struct Log {
    std::filesystem::path path;
    FileDescriptor file;
    RecordBuffer records;

    int flush();
  };

  void begin(double time);
  // Returns 0, or the error.
  int flush();

  std::filesystem::path directory_;
  int attempt_;
  std::string run_id_;
  std::int64_t first_step_ = 0;
  Log lines_;
  Log events_;
  bool has_warned_ = false;
};

}  // namespace ddplaunch
