#pragma once

#include <ctime>
#include <string>
#include <vector>

#include "launcher/cluster/job_spec.h"
#include "proto/control.h"

namespace ddplaunch {

std::string local_time(std::time_t time);

// Each rank's command, device and variables.
std::string describe_plan(const JobSpec& job);

// A line for each job.
std::string list_jobs(const std::vector<proto::JobStatus>& jobs);
// The same for one, and then a line for each rank, or how it ended.
std::string describe_job(const proto::JobStatus& job);

}  // namespace ddplaunch
