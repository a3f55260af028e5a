#include "launcher/cluster/node_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "common/cores.h"
#include "common/error.h"

namespace ddplaunch {
namespace {

constexpr const char* kNoCudaBuild =
    "this ddplaunch was built with a LibTorch that has no CUDA; scripts/install --cuda builds one "
    "that has";

// The GPUs that this job may use.
struct AvailableGpus {
  std::optional<std::string> variable;
  VisibleGpus visible;
  std::string description;

  int count() const { return static_cast<int>(visible.entries.size()); }
};

std::string count_of_gpus(std::size_t count) {
  return fmt::format("{} GPU{}", count, count == 1 ? "" : "s");
}

AvailableGpus find_available_gpus(const Node& node, const Variables& environment) {
  AvailableGpus available;
  // Unlike our own variables, this one means something when empty: no GPUs.
  if (environment.contains(kVisibleGpusVariable)) {
    available.variable = environment.at(kVisibleGpusVariable);
  }
  available.visible = visible_gpus(node.gpus, available.variable);
  if (node.gpus.empty()) {
    available.description = "no NVIDIA driver with a usable GPU was found";
    return available;
  }
  available.description = "this node has " + count_of_gpus(node.gpus.size());
  if (available.variable) {
    available.description += fmt::format(", and CUDA_VISIBLE_DEVICES='{}' shows {}",
                                         *available.variable, available.count());
  }
  if (available.visible.unknown_entry) {
    available.description += fmt::format(", as '{}' is none of them and ends the list",
                                         *available.visible.unknown_entry);
  }
  return available;
}

int count_ranks(const CommandLine& line, bool runs_trainer, bool on_gpus, int gpus, int cores) {
  const RankCount& nproc = line.nproc;
  if (nproc.mode == RankCount::kExactly) return nproc.ranks;
  if (nproc.mode == RankCount::kCores) return cores;
  if (nproc.mode != RankCount::kUnstated) return on_gpus ? gpus : cores;
  if (on_gpus &&
      (runs_trainer || !line.settings.devices.empty() || line.settings.gpus_per_rank > 1)) {
    return gpus;
  }
  return line.check ? 2 : 1;
}

// The GPUs for local ranks 0, 1..., as CUDA numbers them.
std::vector<int> gpus_to_take(const std::vector<int>& listed, const AvailableGpus& available) {
  if (available.count() == 0) {
    throw Error(kExitUsage,
                "GPUs were asked for, but {}. Check nvidia-smi, or run with --device cpu.",
                available.description);
  }
  if (listed.empty()) {
    std::vector<int> all(available.visible.entries.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  if (const int highest = std::ranges::max(listed); highest >= available.count()) {
    throw Error(kExitUsage,
                "--devices lists GPU {}, but {}. It numbers the visible GPUs, here from 0 to {}.",
                highest, available.description, available.count() - 1);
  }
  return listed;
}

// Launchers on one host divide its GPUs in task order, unless the scheduler has already done so.
void keep_to_own_task(const ClusterOptions& cluster, const AvailableGpus& available,
                      Settings& settings) {
  const int each = settings.gpus_per_rank;
  if (cluster.host_tasks == 1 || (settings.devices.empty() && available.count() == each)) return;
  const std::vector<int> all = gpus_to_take(settings.devices, available);
  if (std::ssize(all) / each < cluster.host_tasks) {
    throw Error(kExitUsage,
                "srun has started {} tasks on this node, but there are {} for them. Start fewer, "
                "or ask Slurm for more GPUs.",
                cluster.host_tasks, count_of_gpus(all.size()));
  }
  const auto first = all.begin() + std::ptrdiff_t{cluster.host_task} * each;
  settings.devices.assign(first, first + each);
}

// Which of the node's GPUs a rank sees.
enum class GpusShown : std::uint8_t { kAll, kChosen, kOwn };

GpusShown gpus_to_show(const CommandLine& line, const AvailableGpus& available, bool runs_trainer) {
  // At its first copy between two GPUs, LibTorch creates a CUDA context on every visible GPU.
  if (line.virtual_local_rank || line.settings.gpus_per_rank > 1) return GpusShown::kOwn;
  // A program that is not a trainer uses GPU number LOCAL_RANK.
  if (!runs_trainer) return line.settings.devices.empty() ? GpusShown::kAll : GpusShown::kChosen;
  // A process may see only the first MIG instance of a list.
  const bool has_instances = std::ranges::any_of(available.visible.entries, is_mig_instance);
  return has_instances ? GpusShown::kOwn : GpusShown::kAll;
}

// Workers select one GPU and keep the others visible, since hiding them can stop NCCL from using
// NVLink. Returns the PCI address of each rank's GPU.
std::vector<std::string> assign_gpus(NodePlan& plan, const std::vector<int>& gpus,
                                     const AvailableGpus& available, GpusShown shown) {
  const auto& entries = available.visible.entries;
  std::vector<std::string> chosen;
  chosen.reserve(gpus.size());
  for (const int gpu : gpus) chosen.push_back(entries.at(static_cast<std::size_t>(gpu)));
  const auto each = static_cast<std::size_t>(plan.settings.gpus_per_rank);
  const bool only_own = shown == GpusShown::kOwn;
  const bool only_chosen = shown == GpusShown::kChosen;
  if (shown != GpusShown::kAll) plan.settings.devices.clear();

  std::vector<std::string> buses(plan.placements.size());
  for (std::size_t rank = 0; rank < plan.placements.size(); ++rank) {
    RankPlacement& placement = plan.placements[rank];
    if (only_own) {
      placement.visible_gpus =
          fmt::to_string(fmt::join(std::span(chosen).subspan(rank * each, each), ","));
    } else if (only_chosen || available.variable) {
      // Without spaces, so that CUDA reads the list as we did.
      placement.visible_gpus = fmt::to_string(fmt::join(only_chosen ? chosen : entries, ","));
    }
    if (rank >= gpus.size()) continue;
    const std::size_t as_shown = only_chosen ? rank : static_cast<std::size_t>(gpus[rank]);
    placement.device = fmt::format("cuda:{}", only_own ? 0 : as_shown);
    buses[rank] = available.visible.buses.at(static_cast<std::size_t>(gpus[rank * each]));
  }
  return buses;
}

// As in torchrun, asking for a rank on each GPU asks for GPUs.
DeviceKind device_asked_for(const CommandLine& line) {
  const DeviceKind asked = device_implied_by(line.settings);
  if (line.nproc.mode != RankCount::kGpus) return asked;
  if (asked == DeviceKind::kCpu) {
    throw Error(kExitUsage, "--nproc is gpu, but other flags ask for CPUs. Make it auto.");
  }
  return DeviceKind::kCuda;
}

Error too_few_gpus(const Settings& settings, const AvailableGpus& available, int ranks,
                   int most_ranks) {
  const std::vector<int>& listed = settings.devices;
  return Error(
      kExitUsage, "--nproc is {} and each rank needs {} of its own, but {}. Lower {}, or {}.",
      ranks, count_of_gpus(static_cast<std::size_t>(settings.gpus_per_rank)),
      listed.empty() ? available.description : "--devices lists " + count_of_gpus(listed.size()),
      most_ranks > 0 ? fmt::format("--nproc to {}", most_ranks) : "--gpus-per-rank",
      listed.empty() ? "run with --device cpu" : "list more");
}

void require_debug_rank(const CommandLine& line, int ranks) {
  if (line.supervision.debug_rank.value_or(0) < ranks || line.cluster.spans_nodes()) return;
  throw Error(kExitUsage, "--debug-rank is {}, but the ranks are 0 to {}.",
              line.supervision.debug_rank.value_or(0), ranks - 1);
}

}  // namespace

NodePlan plan_node(const CommandLine& line, bool runs_trainer, const Node& node,
                   const Variables& environment) {
  const AvailableGpus available = find_available_gpus(node, environment);
  const bool can_use_cuda = node.worker_has_cuda || !runs_trainer;
  const DeviceKind asked = device_asked_for(line);
  const bool on_gpus = asked == DeviceKind::kCuda ||
                       (asked == DeviceKind::kAuto && available.count() > 0 && can_use_cuda);
  // A program that is not a trainer chooses its own devices. Check it only if GPUs are requested.
  const bool must_fit_gpus = runs_trainer || asked == DeviceKind::kCuda || line.virtual_local_rank;
  if (available.visible.repeated_entry && must_fit_gpus && asked != DeviceKind::kCpu) {
    throw Error(kExitUsage,
                "CUDA_VISIBLE_DEVICES lists GPU {} twice, which CUDA answers by showing none, and "
                "each rank needs a GPU of its own. List it once.",
                *available.visible.repeated_entry);
  }
  NodePlan plan;
  plan.settings = line.settings;
  if (on_gpus) keep_to_own_task(line.cluster, available, plan.settings);
  const std::vector<int> gpus =
      on_gpus ? gpus_to_take(plan.settings.devices, available) : std::vector<int>();
  plan.settings.device = on_gpus ? DeviceKind::kCuda : DeviceKind::kCpu;
  const int each = line.settings.gpus_per_rank;
  const int most_ranks = static_cast<int>(gpus.size()) / each;
  plan.ranks = count_ranks(line, runs_trainer, on_gpus, std::max(1, most_ranks), node.cores);
  plan.threads_per_rank = threads_per_rank(node.cores, plan.ranks * line.cluster.host_tasks);

  if (on_gpus && must_fit_gpus && plan.ranks > most_ranks) {
    throw too_few_gpus(line.settings, available, plan.ranks, most_ranks);
  }
  if (on_gpus && !can_use_cuda) {
    throw Error(kExitUsage, "GPUs were asked for, but {}.", kNoCudaBuild);
  }
  require_debug_rank(line, plan.ranks);

  plan.placements.resize(static_cast<std::size_t>(plan.ranks));
  const auto buses =
      on_gpus ? assign_gpus(plan, gpus, available, gpus_to_show(line, available, runs_trainer))
              : std::vector<std::string>(plan.placements.size());
  if (line.numa_binding) {
    auto placement = plan.placements.begin();
    for (auto& cpus : bind_ranks(*line.numa_binding, buses)) (placement++)->cpus = std::move(cpus);
  }
  if (runs_trainer && asked == DeviceKind::kAuto) {
    plan.note = fmt::format(
        "running on {}: {}.",
        on_gpus ? count_of_gpus(static_cast<std::size_t>(plan.ranks) * each) : "CPUs",
        on_gpus || available.count() == 0 ? available.description : std::string(kNoCudaBuild));
  }
  return plan;
}

}  // namespace ddplaunch
