#include "launcher/cli/cluster_flags.h"

#include <algorithm>
#include <boost/algorithm/string/erase.hpp>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <fstream>

#include "common/error.h"
#include "common/files.h"
#include "common/network.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr int kMaxNodes = 10'000;
constexpr std::size_t kMaxSecretBytes = 4096;
// As in torchrun.
constexpr std::uint16_t kStaticPort = 29500;
constexpr std::uint16_t kRendezvousPort = 29400;
constexpr std::uint16_t kEtcdPort = 2379;
// Every launcher tries each endpoint while it waits, so a long list would slow a large job's start.
constexpr std::size_t kMaxSlurmEndpoints = 8;

std::uint16_t parse_port(std::string_view text, std::string_view source) {
  return static_cast<std::uint16_t>(parse_integer(text, source, 0, 65535));
}

// Without the brackets of an IPv6 address.
std::string parse_host(std::string_view text, std::string_view /*source*/) {
  return boost::trim_copy_if(normalized(text), [](char c) { return c == '[' || c == ']'; });
}

int parse_node_rank(std::string_view text, std::string_view source) {
  return parse_integer(text, source, 0, kMaxNodes - 1);
}

ClusterFlags::Backend parse_rendezvous_backend(std::string_view text, std::string_view source) {
  const std::string backend = normalized(text);
  if (backend == "static") return ClusterFlags::Backend::kStatic;
  if (backend == "c10d") return ClusterFlags::Backend::kC10d;
  if (backend == "etcd" || backend == "etcd-v2") return ClusterFlags::Backend::kEtcd;
  throw Error(kExitUsage, "{} is '{}', but ddplaunch has only static, c10d and etcd. Use c10d.",
              source, text);
}

// The result has no port if the text has none.
Endpoint parse_endpoint(std::string text) {
  if (text.starts_with("https://")) {
    throw Error(kExitUsage,
                "--rdzv-endpoint has {}, but ddplaunch has no TLS. For an etcd with TLS, run etcd "
                "grpc-proxy on each node, and give its address.",
                text);
  }
  if (text.starts_with("http://")) text.erase(0, std::string_view("http://").size());
  if (text.ends_with('/')) text.pop_back();
  const auto colon = text.find_last_of(":]");
  const bool is_bare_ipv6 = !text.starts_with('[') && std::ranges::count(text, ':') > 1;
  if (colon == std::string::npos || text[colon] != ':' || is_bare_ipv6) {
    return {parse_host(text, ""), {}};
  }
  return {parse_host(text.substr(0, colon), ""),
          {parse_port(text.substr(colon + 1), "the port of --rdzv-endpoint")}};
}

// An editor may have added a byte order mark before the secret, and a newline after it.
std::string cleaned_secret(std::string_view text, std::string_view source) {
  std::string secret(without_byte_order_mark(text));
  boost::trim(secret);
  if (!secret.empty() && secret.size() <= kMaxSecretBytes) return secret;
  throw Error(kExitUsage, "{} is empty, or over {} bytes. Make a secret with: openssl rand -hex 32",
              source, kMaxSecretBytes);
}

std::string read_secret(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string secret(2 * kMaxSecretBytes, '\0');
  if (!file || file.read(secret.data(), std::ssize(secret)).bad()) {
    throw Error(kExitUsage, "cannot read the secret in {}: {}. Every node needs that file.", path,
                errno_text());
  }
  secret.resize(static_cast<std::size_t>(file.gcount()));
  return cleaned_secret(secret, path);
}

}  // namespace

ClusterFlags::ClusterFlags(FlagSet& flags, CommandLine& line)
    : line_(line), cluster_(line.cluster) {
  flags.begin_group("Several nodes");
  flags.add({"--nnodes,--nnode",
             "N|MIN:MAX",
             "Launchers in the job. Default: srun's tasks, or 1",
             {"PET_NNODES"}},
            [this](std::string_view text, std::string_view source) {
              const auto colon = text.find(':');
              cluster_.min_nodes = parse_integer(text.substr(0, colon), source, 1, kMaxNodes);
              cluster_.max_nodes =
                  parse_integer(text.substr(colon + 1), source, cluster_.min_nodes, kMaxNodes);
              nodes_given_ = fmt::format("{} is {}", source, normalized(text));
            });
  flags.add({"--node-rank", "N", "This launcher's number. Default: by arrival", {"PET_NODE_RANK"}},
            parse_node_rank, cluster_.node_rank);
  flags.add({"--master-addr", "HOST", "Node 0's name or address", {"PET_MASTER_ADDR"}}, parse_host,
            host_);
  flags.add({"--master-port",
             "PORT",
             "Where it listens. Default: 29500, or on one node a free one",
             {"PET_MASTER_PORT"}},
            parse_port, port_);
  flags.add({"--rdzv-endpoint",
             "HOST:PORT,...",
             "The same two in one, and then those of other nodes. Default port: 29400",
             {"PET_RDZV_ENDPOINT"}},
            as_typed, endpoint_);
  flags.add({"--rdzv-id",
             "ID",
             "The job's id, which a launcher needs to join, and its logs' name",
             {"PET_RDZV_ID"}},
            as_typed, line.naming.run_id);
  flags.add({"--secret-file",
             "FILE",
             "A secret that it needs as well. Or set DDPLAUNCH_SECRET",
             {"DDPLAUNCH_SECRET_FILE"}},
            as_typed, secret_file_);
  flags.add({"--local-addr",
             "HOST",
             "This node's address. Default: the one that leads to node 0",
             {"PET_LOCAL_ADDR", kLocalAddressVariable}},
            parse_host, cluster_.local_address);
  flags.add({"--join-timeout",
             "DURATION",
             "How long to wait for the other nodes. Default: 10m",
             {"DDPLAUNCH_JOIN_TIMEOUT"}},
            parse_duration, join_timeout_);
  flags.add({"--heartbeat-timeout",
             "DURATION",
             "How long a node may be silent before it is lost. Default: 15s",
             {"DDPLAUNCH_HEARTBEAT_TIMEOUT"}},
            parse_duration, cluster_.heartbeat_timeout);
  flags.add_switch({"--standalone",
                    nullptr,
                    "A job of this node alone, whatever else is set",
                    {"PET_STANDALONE"}},
                   standalone_);
  flags.add({"--rdzv-backend",
             "static|c10d|etcd",
             "With etcd, the endpoints are its servers, and it picks the leader",
             {"PET_RDZV_BACKEND"}},
            parse_rendezvous_backend, backend_);
  flags.add({"--rdzv-conf", "LIST", nullptr, {"PET_RDZV_CONF"}}, as_typed, conf_);
}

void ClusterFlags::finalize(const Variables& environment) {
  if (standalone_) {
    cluster_ = {};
    line_.naming.run_id.reset();
    return;
  }
  if (line_.naming.run_id == "") line_.naming.run_id.reset();
  take_endpoints();
  cluster_.uses_etcd = backend_ == Backend::kEtcd;
  cluster_.may_fail_over = line_.supervision.max_restarts > 0 &&
                           (cluster_.min_nodes < cluster_.max_nodes || cluster_.uses_etcd);
  // Inside a rank of ddplaunch or mpirun, Slurm's variables describe an outer process.
  const bool is_nested = find_variable(environment, kJobIdVariable) ||
                         find_variable(environment, "OMPI_COMM_WORLD_SIZE");
  if (const auto task = is_nested ? std::nullopt : find_slurm_task(environment)) {
    take_from_slurm(*task, environment);
  } else if (!is_nested && names_a_slurm_job(environment)) {
    take_slurm_hosts({}, environment);
    cluster_.only_joins = true;
    cluster_.node_rank = cluster_.node_rank.value_or(0);
  } else if (const auto doubt = doubt_about_slurm(environment);
             doubt && !is_nested && !cluster_.spans_nodes()) {
    cluster_.warnings.push_back(*doubt + " If that is meant, say --standalone.");
  }
  if (cluster_.node_rank.value_or(0) >= cluster_.max_nodes) {
    throw Error(kExitUsage, "--node-rank is {}, but {}, and nodes count from 0.",
                cluster_.node_rank.value_or(0), nodes_given_.value_or("--nnodes is 1"));
  }
  if (cluster_.spans_nodes()) {
    finalize_multi_node(environment);
  } else {
    finalize_single_node();
  }
}

void ClusterFlags::take_endpoints() {
  std::vector<std::string> entries;
  boost::split(entries, endpoint_.value_or(""), [](char c) { return c == ','; });
  for (const std::string& entry : entries) {
    if (!normalized(entry).empty()) cluster_.endpoints.push_back(parse_endpoint(normalized(entry)));
  }
  if (cluster_.endpoints.empty()) {
    endpoint_.reset();
    return;
  }
  host_ = cluster_.endpoints[0].host;
  if (!cluster_.endpoints[0].ports.empty()) port_ = cluster_.endpoints[0].ports[0];
}

// With an --rdzv-id, every step of a Slurm job can find the launchers that another has started.
bool ClusterFlags::names_a_slurm_job(const Variables& environment) const {
  return cluster_.may_fail_over && line_.naming.run_id && !host_ &&
         find_variable(environment, "SLURM_JOB_ID") &&
         find_variable(environment, "SLURM_JOB_NODELIST");
}

void ClusterFlags::take_slurm_hosts(std::vector<std::string> hosts, const Variables& environment) {
  if (names_a_slurm_job(environment)) {
    slurm_ports_ = ports_of_job(fmt::format("slurm-{}-{}", environment.at("SLURM_JOB_ID"),
                                            line_.naming.run_id.value_or("")));
    for (std::string& host : expand_host_list(environment.at("SLURM_JOB_NODELIST"))) {
      if (hosts.size() >= kMaxSlurmEndpoints) break;
      if (std::ranges::count(hosts, host) == 0) hosts.push_back(std::move(host));
    }
  }
  if (hosts.size() == 1) hosts[0] = kLoopbackAddress;
  hosts.resize(std::min(hosts.size(), kMaxSlurmEndpoints));
  for (std::string& host : hosts) cluster_.endpoints.push_back({std::move(host), {}});
  host_ = cluster_.endpoints.at(0).host;
  backend_ = Backend::kStatic;
}

void ClusterFlags::take_from_slurm(const SlurmTask& task, const Variables& environment) {
  const bool may_join_others = names_a_slurm_job(environment) || cluster_.uses_etcd;
  cluster_.only_joins = may_join_others && task.tasks < cluster_.min_nodes;
  if (nodes_given_ && !cluster_.only_joins &&
      (task.tasks < cluster_.min_nodes || task.tasks > cluster_.max_nodes)) {
    const std::string clash = fmt::format(
        "{}, but srun has started {} launchers on {} node{} (SLURM_STEP_NUM_TASKS).", *nodes_given_,
        task.tasks, task.hosts.size(), task.hosts.size() == 1 ? "" : "s");
    if (cluster_.spans_nodes()) {
      throw Error(kExitUsage, "{} Leave it out, and give srun --ntasks-per-node=1.", clash);
    }
    cluster_.warnings.push_back(clash +
                                " Each runs a job of its own. If that is meant, say --standalone.");
    return;
  }
  if (task.tasks > std::ssize(task.hosts)) {
    if (line_.nproc.mode != RankCount::kUnstated && line_.nproc.ranks != 1) {
      throw Error(kExitUsage,
                  "--nproc asks each launcher for several ranks, but srun has started {} launchers "
                  "on {} node{} (SLURM_STEP_NUM_TASKS). Leave --nproc out for one rank a task, "
                  "or give srun --ntasks-per-node=1.",
                  task.tasks, task.hosts.size(), task.hosts.size() == 1 ? "" : "s");
    }
    line_.nproc = {.mode = RankCount::kExactly, .ranks = 1};
    cluster_.host_task = task.local_task;
    cluster_.host_tasks = task.local_tasks;
  }
  if (!nodes_given_) cluster_.min_nodes = cluster_.max_nodes = task.tasks;
  const bool has_host = host_ || cluster_.uses_etcd;
  if (!has_host) {
    slurm_ports_ = ports_of_job(task.step);
    take_slurm_hosts(task.hosts, environment);
  }
  if (!line_.naming.run_id) line_.naming.run_id = task.step;
  if (has_host) return;  // With a given host, node 0 need not be the first task.
  if (!cluster_.node_rank) cluster_.node_rank = task.task;
  if (std::ssize(task.hosts) == task.tasks) cluster_.expected_hosts = task.hosts;
}

// With the c10d backend, the endpoint is only for the launchers' rendezvous. One node needs none.
void ClusterFlags::finalize_single_node() {
  try {
    take_rendezvous_conf();
  } catch (const Error& error) {
    cluster_.warnings.emplace_back(error.what());
  }
  cluster_.uses_etcd = cluster_.may_fail_over = false;
  if (backend_ != Backend::kStatic) return;
  line_.naming.master_addr = host_;
  line_.naming.master_port = port_.value_or(0);
}

void ClusterFlags::finalize_multi_node(const Variables& environment) {
  if (host_.value_or("").empty() || port_ == 0) {
    throw Error(kExitUsage,
                "{}, but nothing says where the nodes meet. Give each the same --master-addr HOST, "
                "or --rdzv-endpoint HOST:PORT, with a port other than 0.",
                nodes_given_.value_or("there are several nodes"));
  }
  if (cluster_.endpoints.empty()) cluster_.endpoints.push_back({host_.value_or(""), {}});
  if (!cluster_.introduces_nodes()) cluster_.endpoints.resize(1);  // Only node 0 listens.
  const std::uint16_t usual_port = endpoint_ ? kRendezvousPort : kStaticPort;
  for (Endpoint& endpoint : cluster_.endpoints) {
    if (endpoint.ports.empty() && !port_) endpoint.ports = slurm_ports_;
    if (endpoint.ports.empty()) {
      endpoint.ports = {port_.value_or(cluster_.uses_etcd ? kEtcdPort : usual_port)};
    }
  }
  if (cluster_.uses_etcd && !line_.naming.run_id) {
    throw Error(
        kExitUsage,
        "--rdzv-backend is etcd, but the job has no id, so it could join another job there. "
        "Give every node the same --rdzv-id.");
  }
  if (backend_ != Backend::kStatic) cluster_.node_rank.reset();  // As in torchrun.
  if (!line_.naming.run_id) line_.naming.run_id = cluster_.job;
  cluster_.job = line_.naming.run_id.value_or("");
  take_rendezvous_conf();
  if (cluster_.node_rank && cluster_.is_host == (cluster_.node_rank != 0)) {
    cluster_.warnings.push_back(fmt::format(
        "is_host in --rdzv-conf has no effect: this is node {}, and node 0 is the host.",
        cluster_.node_rank.value_or(0)));
  }
  cluster_.join_timeout = join_timeout_.value_or(cluster_.join_timeout);
  if (secret_file_) {
    cluster_.secret = read_secret(*secret_file_);
  } else if (environment.contains(kSecretVariable)) {
    // An empty secret is an error. It must not leave the job open to everyone.
    cluster_.secret = cleaned_secret(environment.at(kSecretVariable), kSecretVariable);
  }
}

void ClusterFlags::take_rendezvous_conf() {
  for (const std::string& entry : split_list(boost::erase_all_copy(conf_, " "))) {
    const std::string key = normalized(entry.substr(0, entry.find('=')));
    const std::string typed = entry.substr(entry.find('=') + 1);
    const std::string value = normalized(typed);
    const std::string source = fmt::format("{} in --rdzv-conf", key);
    if (key == "join_timeout" || key == "timeout") {
      cluster_.join_timeout = parse_duration(value, source);
    } else if (key == "last_call_timeout") {
      cluster_.last_call = parse_duration_or_zero(value, source);
    } else if (key == "is_host") {
      cluster_.is_host = value == "t" || value == "y" ||
                         (value != "f" && value != "n" && parse_switch(value, source));
    } else if (cluster_.uses_etcd && key == "etcd_prefix") {
      cluster_.etcd_prefix = typed;
    } else if (cluster_.uses_etcd && key == "protocol") {
      parse_endpoint(value + "://" + host_.value_or(""));  // Refuses https.
    } else if (!key.empty()) {
      cluster_.warnings.push_back(
          fmt::format("{} has no effect. ddplaunch reads join_timeout, timeout, last_call_timeout "
                      "and is_host there, and has --heartbeat-timeout for silent nodes.",
                      source));
    }
  }
}

}  // namespace ddplaunch
