#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/cluster/command_line.h"
#include "launcher/cluster/node_plan.h"
#include "launcher/cluster/program.h"
#include "proto/cluster.h"

namespace ddplaunch {

// Everything that is decided about a job before it starts.
struct JobSpec {
  std::string id;
  CommandLine line;
  Program program;
  NodePlan plan;
  Variables environment;

  std::string run_id() const { return line.naming.run_id.value_or(id); }
};

// The variables that the launcher adds to its own environment. Here and below, `rank` is local.
Variables rank_variables(const JobSpec& job, int rank, const proto::Start& start,
                         const std::string& error_file);
// The executable, and then its arguments.
std::vector<std::string> rank_command(const JobSpec& job, int rank, const proto::Start& start);

// The message that describes this launcher to the leader. The caller adds the nonce and proof.
proto::Join make_join_message(const JobSpec& job);

}  // namespace ddplaunch
