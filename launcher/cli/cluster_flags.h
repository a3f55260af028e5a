#pragma once

#include <optional>
#include <string>

#include "common/slurm.h"
#include "launcher/cli/flag_set.h"
#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// The rendezvous flags, with defaults from Slurm's variables.
class ClusterFlags {
 public:
  enum class Backend : std::uint8_t { kStatic, kC10d, kEtcd };

  ClusterFlags(FlagSet& flags, CommandLine& line);
  ClusterFlags(const ClusterFlags&) = delete;
  ClusterFlags& operator=(const ClusterFlags&) = delete;

  // Combines the parsed flags into the cluster options. Throws a usage Error.
  void finalize(const Variables& environment);

 private:
  void take_endpoints();
  bool names_a_slurm_job(const Variables& environment) const;
  void take_slurm_hosts(std::vector<std::string> hosts, const Variables& environment);
  void take_from_slurm(const SlurmTask& task, const Variables& environment);
  void finalize_single_node();
  void finalize_multi_node(const Variables& environment);
  void take_rendezvous_conf();

  CommandLine& line_;
  ClusterOptions& cluster_;
  std::optional<std::string> nodes_given_;  // As in "--nnodes is 2".
  bool standalone_ = false;
  Backend backend_ = Backend::kStatic;
  std::optional<std::string> endpoint_;
  std::optional<std::string> host_;
  std::optional<std::uint16_t> port_;
  std::vector<std::uint16_t> slurm_ports_;
  std::optional<std::chrono::milliseconds> join_timeout_;
  std::string conf_;
  std::optional<std::string> secret_file_;
};

}  // namespace ddplaunch
