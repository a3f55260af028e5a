#include "worker/comm/world.h"

#include <map>
#include <numeric>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/device/cuda_facts.h"

namespace ddplaunch {
namespace {

// An id that is equal for all users of a device, whatever index their CUDA gives it.
std::string physical_id(c10::Device device, BackendKind backend) {
  const auto gpu = gpu_facts(device);
  if (!gpu) return machine_id() + "/" + device.str();
  // NCCL identifies a GPU by its bus, so it treats two MIG instances of one GPU as one device.
  return backend == BackendKind::kNccl ? machine_id() + "/" + gpu->bus : gpu->uuid;
}

// One rank's use of one device.
struct Claim {
  int rank = 0;
  std::string physical_id;
  std::string device;
  std::string host;
  std::string view;
};
BOOST_DESCRIBE_STRUCT(Claim, (), (rank, physical_id, device, host, view))

// How this process names `device`. Two GPUs of one machine can have the same name only if each is
// hidden from the other's process, as by Slurm's cgroups. CUDA_VISIBLE_DEVICES alone hides less.
std::string view_of(c10::Device device) {
  const auto visible = find_variable(process_environment(), kVisibleGpusVariable);
  return fmt::format("{}/{}/{}", machine_id(), std::hash<std::string>()(visible.value_or("")),
                     device.index());
}

std::vector<Claim> join_claims(const std::vector<std::vector<Claim>>& by_rank) {
  std::vector<Claim> claims;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    if (by_rank[rank].empty() != by_rank[0].empty()) {
      throw Error(kExitUsage,
                  "rank {} found a GPU and rank {} found none. Set DDPLAUNCH_DEVICE to cuda to see "
                  "why, or to cpu to do without.",
                  by_rank[0].empty() ? rank : 0, by_rank[0].empty() ? 0 : rank);
    }
    claims.insert(claims.end(), by_rank[rank].begin(), by_rank[rank].end());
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

GroupMembers all_ranks(const RankInfo& info) {
  std::vector<int> all(static_cast<std::size_t>(info.world_size));
  std::iota(all.begin(), all.end(), 0);
  return {proto::kWorldGroup, "world", all, info.rank};
}

// The point with `otherwise` on the axes that are not among `axes`.
MeshPoint only_along(int axes, const MeshPoint& point, int otherwise) {
  const auto pick = [&](unsigned axis, int value) {
    return (static_cast<unsigned>(axes) & axis) != 0 ? value : otherwise;
  };
  return {pick(DeviceMesh::kReplicate, point.replicate), pick(DeviceMesh::kShard, point.shard),
          pick(DeviceMesh::kTensor, point.tensor)};
}

Rendezvous join_ranks(const RankInfo& info, const Settings& settings, StatusReporter& status,
                      FileDescriptor store_socket) {
  status.table().begin_call(status.slot(), proto::kWorldGroup, "the rendezvous");
  const StatusReporter::Waiting waiting(status);
  return {info, settings.collective_timeout, std::move(store_socket)};
}

}  // namespace

World::World(const RankInfo& info, const Settings& settings, c10::Device device,
             StatusReporter& status, FileDescriptor store_socket)
    : status_(status),
      backend_(settings.backend),
      rendezvous_(join_ranks(info, settings, status, std::move(store_socket))),
      mesh_(groups_.emplace_back(rendezvous_, status_, all_ranks(info), backend_, device)) {}

void World::claim_devices(const std::vector<c10::Device>& devices) {
  const BackendKind backend = group().backend_kind();
  std::vector<Claim> own;
  for (const c10::Device device : devices) {
    if (device.is_cpu()) continue;
    own.push_back(
        {info().rank, physical_id(device, backend), device.str(), host_name(), view_of(device)});
  }
  const std::vector<Claim> claims = join_claims(all_gather_object(group(), own));
  require_no_sharing(claims, devices.size() > 1);
  const bool is_start_up = devices.size() == 1;
  if (is_start_up && info().rank == 0 && backend == BackendKind::kNccl) {
    warn_of_hidden_peers(claims);
  }
  for (ProcessGroup& member_of : groups_) member_of.connect(devices, group());
}

const ProcessGroup& World::split(int color, int key, const std::string& name) {
  const auto row = static_cast<int>(groups_.size());
  if (row == proto::kRowOfMessages) {
    throw Error("a rank can be in at most {} groups, with those of the mesh. Keep and reuse them.",
                row - 1);
  }
  std::multimap<int, int> ranks_by_key;
  const std::array own{color, key, info().rank};
  for (const auto [its_color, its_key, rank] : all_gather_object(group(), own)) {
    if (its_color == color) ranks_by_key.emplace(its_key, rank);
  }
  GroupMembers members{};
  for (const auto [its_key, rank] : ranks_by_key) {
    if (rank == info().rank) members.rank = members.size();
    members.world_ranks.push_back(rank);
  }
  members.id = proto::group_id(row, members.world_ranks[0]);
  members.name = fmt::format("rank {}'s {}", members.world_ranks[0], name);
  groups_.emplace_back(rendezvous_, status_, std::move(members), backend_, group().device())
      .connect(group().devices(), group());
  return groups_.back();
}

const DeviceMesh& World::use_mesh() {
  is_mesh_in_use_ = true;
  return mesh_;
}

MeshPoint World::init_mesh(const MeshOptions& options) {
  require_same_as_main(group(),
                       {fmt::format("replicate = {}, shard = {} and tensor = {}", options.replicate,
                                    options.shard, options.tensor)},
                       "ctx.init_mesh", "Give every rank the same options.");
  const MeshPoint shape = mesh_shape(options, rendezvous_.nodes());
  const MeshPoint own = mesh_coordinates(shape, rendezvous_.nodes(), info().rank);
  const auto place_of = [&](const MeshPoint& point) {
    return (point.replicate * shape.shard + point.shard) * shape.tensor + point.tensor;
  };
  // An axis of size 1 changes no group, so several sets of axes can share one.
  std::vector<std::pair<MeshPoint, const ProcessGroup*>> made{{shape, &group()}};
  using enum DeviceMesh::Axis;
  for (const auto& [axes, name] : {std::pair<int, const char*>(kTensor, "tensor group"),
                                   {kShard, "shard group"},
                                   {kReplicate, "replicate group"},
                                   {DeviceMesh::kData, "data group"},
                                   {kReplicate + kTensor, "replicate and tensor group"}}) {
    const MeshPoint sizes = only_along(axes, shape, 1);
    const auto found = std::ranges::find(made, sizes, [](const auto& item) { return item.first; });
    if (found != made.end()) {
      mesh_.groups_.at(axes) = found->second;
      continue;
    }
    const int color = place_of(only_along(DeviceMesh::kAll - axes, own, 0));
    mesh_.groups_.at(axes) = made.emplace_back(sizes, &split(color, place_of(own), name)).second;
  }
  is_mesh_in_use_ = true;
  return shape;
}

void World::heartbeat() {
  status_.heartbeat();
  for (const ProcessGroup& member_of : groups_) member_of.backend_for(c10::kCPU).heartbeat();
}

void World::close_host_connections() {
  for (ProcessGroup& member_of : groups_) member_of.close_host_connections();
}

void World::shut_down() {
  for (ProcessGroup& member_of : groups_) member_of.shut_down();
}

}  // namespace ddplaunch
