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
// The line for one job, followed by a line for each rank and by how the job ended.
std::string describe_job(const proto::JobStatus& job);

}  // namespace ddplaunch
