#include "worker/comm/process_group.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "common/log.h"
#include "worker/comm/mesh_plan.h"
#include "worker/comm/shm/backend.h"
#include "worker/comm/two_level_backend.h"
#include "worker/device/device.h"
#include "worker/device/graph.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::milliseconds kDevicePollInterval(100);

// Some of the members, by their ranks in the group. This rank must be one of them.
GroupMembers subset_of(const GroupMembers& members, const std::vector<int>& ranks,
                       const char* name) {
  GroupMembers subset{members.id, members.name + name, {}, 0};
  for (const int rank : ranks) {
    if (rank == members.rank) subset.rank = subset.size();
    subset.world_ranks.push_back(members.world_ranks[static_cast<std::size_t>(rank)]);
  }
  return subset;
}

std::unique_ptr<Backend> connect_two_levels(const Rendezvous& rendezvous,
                                            const GroupMembers& members,
                                            const std::vector<std::vector<int>>& nodes,
                                            const C10dGroup& gloo) {
  std::vector<int> leaders;
  std::unique_ptr<Backend> within_node;
  for (const std::vector<int>& node : nodes) {
    leaders.push_back(node[0]);
    if (std::ranges::count(node, members.rank) == 0) continue;
    within_node = ShmBackend::connect(rendezvous, members, subset_of(members, node, ""), gloo);
  }
  std::unique_ptr<Backend> between_nodes;
  if (std::ranges::count(leaders, members.rank) > 0) {
    between_nodes = std::make_unique<Backend>(
        connect_gloo(rendezvous, subset_of(members, leaders, "/leaders"), c10::kCPU));
  }
  return std::make_unique<TwoLevelBackend>(gloo, nodes, std::move(within_node),
                                           std::move(between_nodes));
}

// Null if the group must use Gloo alone.
std::unique_ptr<Backend> try_shared_memory(const Rendezvous& rendezvous,
                                           const GroupMembers& members, BackendKind backend,
                                           const C10dGroup& gloo) {
  if (backend == BackendKind::kGloo) return {};
  const bool is_required = backend == BackendKind::kShm;
  std::vector<int> node_of_member;
  node_of_member.reserve(members.world_ranks.size());
  for (const int rank : members.world_ranks) {
    node_of_member.push_back(rendezvous.nodes()[static_cast<std::size_t>(rank)]);
  }
  const std::vector<std::vector<int>> nodes = ranks_by_node(node_of_member);
  try {
    if (is_required || nodes.size() == 1) {
      return ShmBackend::connect(rendezvous, members, members, gloo);
    }
    if (std::ssize(nodes) == members.size()) return {};
    return connect_two_levels(rendezvous, members, nodes, gloo);
  } catch (const Error& error) {
    if (is_required) throw Error(kExitUsage, "{}. Run with --backend gloo.", error.what());
    if (members.id == proto::kWorldGroup && members.rank == 0) {
      log_warning(fmt::format("{}, so they use the slower Gloo.", error.what()));
    }
    return {};
  }
}

}  // namespace

// Tells the launcher which collective this rank's GPU has not reached yet. The host queues work
// ahead of its GPU, so when one GPU hangs, the hosts' progress does not show which one it is.
class ProcessGroup::DeviceProgress {
 public:
  DeviceProgress(const CollectiveChecker& checker, c10::Device device)
      : checker_(checker),
        poller_([this, device](const std::stop_token& stop) { poll(stop, device); }) {}

  // The call's input has been queued on `device`.
  void add_call(std::uint64_t number, c10::Device device) {
    c10::Event event(device.type());
    event.record(at::accelerator::getCurrentStream(device.index()));
    const std::scoped_lock lock(mutex_);
    pending_.push_back({number, std::move(event)});
  }

 private:
  struct PendingCall {
    std::uint64_t number;
    c10::Event input_is_ready;
  };

  void poll(const std::stop_token& stop, c10::Device device) try {
    adopt_thread(device);
    std::unique_lock lock(mutex_);
    const auto must_stop = [&] { return stop.stop_requested(); };
    while (!stopping_.wait_for(lock, stop, kDevicePollInterval, must_stop)) {
      while (!pending_.empty() && pending_.front().input_is_ready.query()) pending_.pop_front();
      checker_.set_unreached_call(pending_.empty() ? 0 : pending_.front().number);
    }
  } catch (const c10::Error&) {
    return;  // The GPU has failed, and the training thread gets the same error.
  }

  const CollectiveChecker& checker_;
  std::mutex mutex_;
  std::condition_variable_any stopping_;
  std::deque<PendingCall> pending_;
  std::jthread poller_;  // The training thread cannot poll while it is blocked.
};

ProcessGroup::ProcessGroup(const Rendezvous& rendezvous, StatusReporter& status,
                           GroupMembers members, BackendKind backend, c10::Device device)
    : rendezvous_(rendezvous),
      status_(status),
      members_(std::move(members)),
      checker_(status, rendezvous.info(), members_.id, members_.world_ranks),
      devices_{device} {
  await(
      [&] {
        const C10dGroup gloo = connect_gloo(rendezvous, members_, device);
        gloo_ = std::make_unique<Backend>(gloo);
        shared_memory_ = try_shared_memory(rendezvous, members_, backend, gloo);
      },
      begin_call("start-up", c10::kCPU));
  if (device.is_cuda() && backend != BackendKind::kGloo) kind_ = BackendKind::kNccl;
  if (device.is_cpu() && dynamic_cast<const ShmBackend*>(shared_memory_.get()) != nullptr) {
    kind_ = BackendKind::kShm;
  }
  if (!device.is_cpu() && size() > 1) {
    device_progress_ = std::make_unique<DeviceProgress>(checker_, device);
  }
}

ProcessGroup::~ProcessGroup() = default;

void ProcessGroup::connect(const std::vector<c10::Device>& devices, const ProcessGroup& world) {
  devices_ = devices;
  while (kind_ == BackendKind::kNccl && nccl_.size() < devices_.size()) {
    const std::string name = fmt::format("{}/nccl{}", members_.name, nccl_.size());
    const c10::Device device = devices_[nccl_.size()];
    const C10dGroup parent = this == &world ? C10dGroup() : world.backend_for(device).c10d_group();
    nccl_.push_back(std::make_unique<Backend>(
        await([&] { return connect_nccl(rendezvous_, members_, name, device, parent); },
              begin_call("NCCL's start-up", c10::kCPU))));
  }
}

Backend& ProcessGroup::backend_for(c10::Device device) const {
  if (device.is_cpu()) return shared_memory_ ? *shared_memory_ : *gloo_;
  const auto found = std::ranges::find(devices_, device);
  if (found == devices_.end()) {
    throw Error("a collective got a tensor on {}, but this rank's device is {}. Use ctx.device().",
                device.str(), devices_.front().str());
  }
  if (kind_ != BackendKind::kNccl) return *gloo_;
  return *nccl_.at(static_cast<std::size_t>(found - devices_.begin()));
}

std::string ProcessGroup::with_name(std::string_view description) const {
  if (members_.id == proto::kWorldGroup) return std::string(description);
  return fmt::format("{} in {}", description, members_.name);
}

void ProcessGroup::communicate_with_one(const std::string& description,
                                        const std::function<void()>& exchange) const {
  const std::string call = with_name(description);
  status_.table().begin_call(status_.slot(), proto::group_of_messages(world_rank(rank())), call);
  await(exchange, call);
}

std::string ProcessGroup::begin_call(std::string_view description, c10::Device device) const {
  std::string call = with_name(description);
  const std::uint64_t number = checker_.begin(call);
  if (device_progress_ && !device.is_cpu() && !is_capturing()) {
    device_progress_->add_call(number, device);
  }
  return call;
}

void ProcessGroup::close_host_connections() {
  shared_memory_.reset();
  gloo_.reset();
}

void ProcessGroup::shut_down() {
  device_progress_.reset();
  close_host_connections();
  for (const auto& nccl : nccl_) {
    await([&] { nccl->shut_down(); }, begin_call("NCCL's shutdown", c10::kCPU));
  }
  nccl_.clear();
}

void ProcessGroup::throw_as_peer_error(const std::exception& error) const {
  const auto* from_libtorch = dynamic_cast<const c10::Error*>(&error);
  throw PeerError(
      "{} failed, most likely because another rank has ended, is stuck or makes other calls: {}",
      with_name("a collective"),
      from_libtorch != nullptr ? from_libtorch->what_without_backtrace() : error.what());
}

}  // namespace ddplaunch
