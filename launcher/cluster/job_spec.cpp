#include "launcher/cluster/job_spec.h"

#include <boost/algorithm/string/replace.hpp>

#include "common/network.h"
#include "common/units.h"

namespace ddplaunch {

namespace {

std::string master_address(const JobSpec& job, const proto::Start& start) {
  if (start.master_addr) return *start.master_addr;
  const ClusterOptions& cluster = job.line.cluster;
  // On one node, a trainer's store listens on loopback only.
  if (!cluster.spans_nodes()) {
    return job.program.is_trainer ? kLoopbackAddress
                                  : job.line.naming.master_addr.value_or(kLoopbackAddress);
  }
  const bool listens_elsewhere = cluster.is_node_0().value_or(false) && cluster.local_address;
  return listens_elsewhere ? cluster.local_address.value_or("") : cluster.endpoints.at(0).host;
}

}  // namespace

Variables rank_variables(const JobSpec& job, int rank, const proto::Start& start,
                         const std::string& error_file) {
  const NodePlan& plan = job.plan;
  const CommandLine& line = job.line;
  const bool is_trainer = job.program.is_trainer;
  const int global_rank = start.first_rank + rank;
  Variables variables{{"GROUP_RANK", std::to_string(start.node_rank)},
                      {"GROUP_WORLD_SIZE", std::to_string(start.nodes)},
                      {"ROLE_NAME", line.naming.role},
                      {"ROLE_RANK", std::to_string(global_rank)},
                      {"ROLE_WORLD_SIZE", std::to_string(start.world_size)},
                      {"TORCHELASTIC_MAX_RESTARTS", std::to_string(line.supervision.max_restarts)},
                      {kRunIdVariable, job.run_id()},
                      {kErrorFileVariable, error_file},
                      {kLocalAddressVariable, line.cluster.local_address.value_or("")},
                      {kJobIdVariable, job.id}};
  // A trainer keeps its real local rank: it finds its GPU without the virtual one.
  write_rank_info({.rank = global_rank,
                   .world_size = start.world_size,
                   .local_rank = line.virtual_local_rank && !is_trainer ? 0 : rank,
                   .local_world_size = plan.ranks,
                   .master_addr = master_address(job, start),
                   .master_port = start.store_port,
                   .restart_count = start.attempt},
                  variables);
  // With torchrun's "True", no rank serves a store, and a script that changes MASTER_PORT hangs.
  // With "1", rank 0 tries to serve one, and c10d uses ours if that has the port.
  if (start.launcher_serves_store) variables[kAgentStoreVariable] = "1";
  write_settings(plan.settings, variables);
  if (is_trainer && !start.job_uid.empty()) variables[kJobUidVariable] = start.job_uid;
  if (const auto& visible = plan.placements.at(static_cast<std::size_t>(rank)).visible_gpus) {
    variables[kVisibleGpusVariable] = *visible;
  }
  if (is_trainer && line.supervision.debug_rank == global_rank) variables[kDebugVariable] = "1";

  const auto unless_set = [&](const char* name, const std::string& value) {
    if (!find_variable(job.environment, name)) variables[name] = value;
  };
  unless_set(kThreadsVariable, std::to_string(plan.threads_per_rank));
  unless_set("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  // Makes Python print its stack when it crashes.
  if (!is_trainer) unless_set("PYTHONFAULTHANDLER", "1");
  // NCCL would listen on an external interface, which a job on one node does not need.
  if (plan.settings.device == DeviceKind::kCuda && start.nodes == 1) {
    unless_set("NCCL_SOCKET_IFNAME", "lo");
  }
  return variables;
}

std::vector<std::string> rank_command(const JobSpec& job, int rank, const proto::Start& start) {
  std::vector<std::string> command;
  if (!job.program.is_trainer && job.line.supervision.debug_rank == start.first_rank + rank) {
    command = {"/proc/self/exe", kAwaitDebuggerArgument};
  }
  command.push_back(job.program.executable.string());
  for (const std::string& argument : job.program.arguments) {
    command.push_back(boost::replace_all_copy(argument, "${local_rank}", std::to_string(rank)));
  }
  return command;
}

proto::Join make_join_message(const JobSpec& job) {
  const ClusterOptions& cluster = job.line.cluster;
  const Settings& settings = job.plan.settings;
  const auto or_unset = [](std::optional<int> value) {
    return value ? std::to_string(*value) : "unset";
  };
  const char* program = job.program.is_trainer ? "a trainer" : "no trainer";
  proto::Join join{
      .job = cluster.job,
      .host = host_name(),
      .ranks = job.plan.ranks,
      .node_rank = cluster.node_rank,
      .settings = {{"ddplaunch's version", DDPLAUNCH_VERSION},
                   {"the program", job.line.check ? "ddplaunch check" : program},
                   {"--nnodes", fmt::format("{}:{}", cluster.min_nodes, cluster.max_nodes)},
                   {"--node-rank", cluster.node_rank ? "given" : "not given"},
                   {"--max-restarts", std::to_string(job.line.supervision.max_restarts)},
                   {"--hang-timeout", format_duration(job.line.supervision.hang_timeout)},
                   {"--heartbeat-timeout", format_duration(cluster.heartbeat_timeout)}}};
  if (!job.program.is_trainer) return join;
  join.settings.insert(
      {{"LibTorch's version", DDPLAUNCH_LIBTORCH_VERSION},
       {"--device", std::string(name_of(settings.device))},
       {"--backend", std::string(name_of(settings.backend))},
       {"--gpus-per-rank", std::to_string(settings.gpus_per_rank)},
       {"--deterministic", settings.deterministic ? "given" : "not given"},
       {"--log-every", or_unset(settings.log_every_steps)},
       {"--profile", settings.profile ? format_profiled_steps(*settings.profile) : "unset"},
       {"--snapshot-percent", fmt::format("{}", settings.snapshot_percent)},
       {"--max-steps", or_unset(settings.max_steps)}});
  return join;
}

}  // namespace ddplaunch
