#include "worker/comm/group.h"

#include <algorithm>

#include "common/log.h"
#include "worker/comm/backends.h"
#include "worker/comm/shm_backend.h"

namespace ddplaunch {
namespace {

// Null if the job is to use Gloo alone.
c10::intrusive_ptr<ShmBackend> try_shared_memory(const Rendezvous& rendezvous, BackendKind backend,
                                                 const c10::intrusive_ptr<c10d::Backend>& gloo) {
  const RankInfo& info = rendezvous.info();
  const bool insist = backend == BackendKind::kShm;
  if (backend == BackendKind::kGloo || (!insist && info.local_world_size != info.world_size)) {
    return {};
  }
  try {
    return ShmBackend::connect(rendezvous, gloo);
  } catch (const Error& error) {
    if (insist) throw Error(kExitUsage, "{}. Run with --backend gloo.", error.what());
    if (info.rank == 0) log_warning(fmt::format("{}, so they use the slower Gloo.", error.what()));
    return {};
  }
}

}  // namespace

Group::Group(const Rendezvous& rendezvous, BackendKind backend, c10::Device device,
             Lockstep& lockstep)
    : rendezvous_(rendezvous),
      lockstep_(lockstep),
      device_(device),
      uses_nccl_(device.is_cuda() && backend != BackendKind::kGloo),
      devices_{device} {
  using c10d::ProcessGroup;
  communicate("start-up", [&] {
    c10::intrusive_ptr<c10d::Backend> host = connect_gloo(rendezvous);
    auto type = ProcessGroup::GLOO;
    if (const auto shared_memory = try_shared_memory(rendezvous, backend, host)) {
      shared_memory_ = shared_memory.get();
      host = shared_memory;
      type = ProcessGroup::CUSTOM;
    }
    host_group_ = c10::make_intrusive<ProcessGroup>(rendezvous.store_for("host"), rank(), size());
    host_group_->setDefaultBackend(type);
    host_group_->setBackend(c10::kCPU, type, host);
    if (!device.is_cpu() && !uses_nccl_) host_group_->setBackend(device.type(), type, host);
  });
  if (!device.is_cpu() && size() > 1) {
    device_progress_ = std::make_unique<DeviceProgress>(lockstep, device);
  }
}

BackendKind Group::backend() const {
  if (uses_nccl_) return BackendKind::kNccl;
  return shared_memory_ != nullptr && !device_.is_cuda() ? BackendKind::kShm : BackendKind::kGloo;
}

void Group::connect(const std::vector<c10::Device>& devices) {
  devices_ = devices;
  while (uses_nccl_ && nccl_groups_.size() < devices_.size()) {
    const std::size_t next = nccl_groups_.size();
    nccl_groups_.push_back(communicate("NCCL's start-up", [&] {
      return connect_nccl(rendezvous_, fmt::format("nccl{}", next), devices_[next]);
    }));
  }
}

const c10::intrusive_ptr<c10d::ProcessGroup>& Group::for_tensors_on(c10::Device device) const {
  if (device.is_cpu()) return host_group_;
  const auto found = std::ranges::find(devices_, device);
  if (found == devices_.end()) {
    throw Error("a collective got a tensor on {}, but this rank's device is {}. Use ctx.device().",
                device.str(), device_.str());
  }
  return uses_nccl_ ? nccl_groups_.at(static_cast<std::size_t>(found - devices_.begin()))
                    : host_group_;
}

void Group::note_progress() {
  lockstep_.beat();
  if (shared_memory_ != nullptr) shared_memory_->note_progress();
}

void Group::hang_up() {
  shared_memory_ = nullptr;
  host_group_.reset();
}

void Group::shut_down() {
  device_progress_.reset();
  hang_up();
  for (const auto& nccl : nccl_groups_) communicate("NCCL's shutdown", [&] { nccl->shutdown(); });
  nccl_groups_.clear();
}

void Group::throw_as_peer_error(const std::exception& error) {
  const auto* from_libtorch = dynamic_cast<const c10::Error*>(&error);
  throw PeerError(
      "a collective failed, most likely because another rank has ended, is stuck or makes other "
      "calls: {}",
      from_libtorch != nullptr ? from_libtorch->what_without_backtrace() : error.what());
}

std::string describe_call(std::string_view collective, const at::Tensor& tensor) {
  return fmt::format("{} of {} x {}", collective, tensor.numel(), toString(tensor.scalar_type()));
}

}  // namespace ddplaunch
