#include "worker/comm/claim.h"

#include <fstream>
#include <map>
#include <sstream>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/device/cuda_facts.h"

namespace ddplaunch {
namespace {

// Containers on two machines may have one name, so NCCL tells hosts apart by their boot ids too.
std::string machine_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return host_name() + "/" + boot_id;
}

// One word that is the same for all users of a device, however their CUDA numbers it.
std::string physical_id(c10::Device device, BackendKind backend) {
  const auto gpu = gpu_facts(device);
  if (!gpu) return machine_id() + "/" + device.str();
  // NCCL goes by the bus, so it takes two MIG instances of one GPU for the same device.
  return backend == BackendKind::kNccl ? machine_id() + "/" + gpu->bus : gpu->uuid;
}

// One rank's hold on one device. No field has a space.
struct Claim {
  std::size_t rank = 0;
  std::string physical_id;
  std::string device;
  std::string host;
  std::string view;
};

// How this process names `device`. Two GPUs of one machine can have the same name only if each is
// hidden from the other's process, as by Slurm's cgroups. CUDA_VISIBLE_DEVICES alone hides less.
std::string view_of(c10::Device device) {
  const auto visible = find_variable(process_environment(), kVisibleGpusVariable);
  return fmt::format("{}/{}/{}", machine_id(), std::hash<std::string>()(visible.value_or("")),
                     device.index());
}

std::vector<Claim> parse_claims(const std::vector<std::string>& texts) {
  std::vector<Claim> claims;
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].empty() != texts[0].empty()) {
      throw Error(kExitUsage,
                  "rank {} found a GPU and rank {} found none. Set DDPLAUNCH_DEVICE to cuda to see "
                  "why, or to cpu to do without.",
                  texts[0].empty() ? rank : 0, texts[0].empty() ? 0 : rank);
    }
    std::istringstream words(texts[rank]);
    for (Claim claim; words >> claim.physical_id >> claim.device >> claim.host >> claim.view;) {
      claim.rank = rank;
      claims.push_back(claim);
    }
  }
  return claims;
}

// The first two claims of different ranks that agree in `field`.
std::optional<std::pair<Claim, Claim>> find_equal(const std::vector<Claim>& claims,
                                                  std::string Claim::* field) {
  std::map<std::string, const Claim*> seen;
  for (const Claim& claim : claims) {
    const Claim* first = seen.emplace(claim.*field, &claim).first->second;
    if (first->rank != claim.rank) return std::pair(*first, claim);
  }
  return std::nullopt;
}

void require_no_sharing(const std::vector<Claim>& claims, bool model_is_spread) {
  const auto sharers = find_equal(claims, &Claim::physical_id);
  if (!sharers) return;
  const auto& [first, second] = *sharers;
  throw Error(
      kExitUsage, "rank {}'s {} and rank {}'s {} are one physical GPU of {}. {}", first.rank,
      first.device, second.rank, second.device, second.host,
      model_is_spread
          ? "Spread a model only over GPUs that no other rank has, as with --gpus-per-rank 2."
          : "Start fewer ranks there, or show each another GPU in CUDA_VISIBLE_DEVICES. MIG "
            "instances of one GPU need --backend gloo.");
}

void warn_of_hidden_peers(const std::vector<Claim>& claims) {
  const auto strangers = find_equal(claims, &Claim::view);
  if (!strangers) return;
  log_warning(fmt::format(
      "ranks {} and {} are both on {}, but neither can see the other's GPU, as under srun "
      "--gpus-per-task. NCCL may then fail with 'invalid device ordinal', or do without NVLink. "
      "Ask Slurm for --gpus-per-node instead: each rank still takes only its own GPU.",
      strangers->first.rank, strangers->second.rank, strangers->first.host));
}

}  // namespace

void claim_devices(Group& group, const std::vector<c10::Device>& devices) {
  std::string claim;
  for (const c10::Device device : devices) {
    if (device.is_cpu()) continue;
    claim += fmt::format("{} {} {} {}\n", physical_id(device, group.backend()), device.str(),
                         host_name(), view_of(device));
  }
  const std::vector<Claim> claims = parse_claims(all_gather(group, claim));
  require_no_sharing(claims, devices.size() > 1);
  const bool is_start_up = devices.size() == 1;
  if (is_start_up && group.rank() == 0 && group.backend() == BackendKind::kNccl) {
    warn_of_hidden_peers(claims);
  }
  group.connect(devices);
}

}  // namespace ddplaunch
