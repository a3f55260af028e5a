#pragma once

#include <chrono>
#include <optional>

#include "launcher/cluster/job_spec.h"
#include "launcher/daemon/job_directory.h"
#include "launcher/output/log_layout.h"
#include "launcher/process/guard.h"
#include "proto/cluster.h"

namespace ddplaunch {

struct DaemonConfig {
  const JobSpec& job;
  const LogLayout& layout;
  const JobDirectory* directory = nullptr;  // If null, the job has no control socket either.
  FileDescriptor listener{};
  // If set, ranks that run past the deadline count as a hang, and the caller prints the summary.
  std::optional<std::chrono::steady_clock::time_point> deadline{};
};

// Joins the job or leads it, and runs this node's ranks, until the job has ended and its output is
// written. The result has an exit code.
proto::Ending run_daemon(DaemonConfig config, FrontLink front);

// The status of a job that has not started yet.
proto::JobStatus first_status(const JobSpec& job, const LogLayout& layout);

}  // namespace ddplaunch
