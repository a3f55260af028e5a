#pragma once

#include <ctime>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/cluster/job_spec.h"
#include "proto/control.h"
#include "proto/status_table.h"

namespace ddplaunch {

// For a log, where rank 0 prints the metrics.
std::string plain_progress(const proto::TrainingProgress& progress);

struct Terminal {
  int columns = 80;
  bool has_colour = false;
};

// As much as fits on one line, the most useful parts first. `metrics` has one metric on each line.
std::string live_progress(const proto::TrainingProgress& progress, std::string_view metrics,
                          const Terminal& terminal);

std::string local_time(std::time_t time);

// Each rank's command, device and variables.
std::string describe_plan(const JobSpec& job);

// A line for each job.
std::string list_jobs(const std::vector<proto::JobStatus>& jobs);
// The line for one job, followed by a line for each rank and by how the job ended.
std::string describe_job(const proto::JobStatus& job);

}  // namespace ddplaunch
