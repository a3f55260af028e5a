#include "worker/comm/process_group.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "common/log.h"
#include "worker/comm/shm/backend.h"
#include "worker/device/device.h"
#include "worker/device/graph.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::milliseconds kDevicePollInterval(100);

// Null if the group must use Gloo alone.
std::unique_ptr<Backend> try_shared_memory(const Rendezvous& rendezvous,
                                           const GroupMembers& members, BackendKind backend,
                                           const C10dGroup& gloo) {
  const RankInfo& info = rendezvous.info();
  const bool is_required = backend == BackendKind::kShm;
  if (backend == BackendKind::kGloo || (!is_required && info.local_world_size != info.world_size)) {
    return {};
  }
  try {
    return ShmBackend::connect(rendezvous, members, gloo);
  } catch (const Error& error) {
    if (is_required) throw Error(kExitUsage, "{}. Run with --backend gloo.", error.what());
    if (info.rank == 0) log_warning(fmt::format("{}, so they use the slower Gloo.", error.what()));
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
  if (device.is_cpu() && shared_memory_) kind_ = BackendKind::kShm;
  if (!device.is_cpu() && size() > 1) {
    device_progress_ = std::make_unique<DeviceProgress>(checker_, device);
  }
}

ProcessGroup::~ProcessGroup() = default;

void ProcessGroup::connect(const std::vector<c10::Device>& devices) {
  devices_ = devices;
  while (kind_ == BackendKind::kNccl && nccl_.size() < devices_.size()) {
    const std::string name = fmt::format("{}/nccl{}", members_.name, nccl_.size());
    nccl_.push_back(std::make_unique<Backend>(
        await([&] { return connect_nccl(rendezvous_, members_, name, devices_[nccl_.size()]); },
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

std::string ProcessGroup::begin_call(std::string_view description, c10::Device device) const {
  std::string call(description);
  if (members_.id != proto::kWorldGroup) call += " in " + members_.name;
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

void ProcessGroup::throw_as_peer_error(const std::exception& error) {
  const auto* from_libtorch = dynamic_cast<const c10::Error*>(&error);
  throw PeerError(
      "a collective failed, most likely because another rank has ended, is stuck or makes other "
      "calls: {}",
      from_libtorch != nullptr ? from_libtorch->what_without_backtrace() : error.what());
}

}  // namespace ddplaunch
