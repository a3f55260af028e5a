#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "common/error.h"
#include "worker/comm/backend.h"

namespace ddplaunch {

C10dGroup connect_nccl(const Rendezvous& rendezvous, const GroupMembers& members,
                       const std::string& name, c10::Device device, const C10dGroup& parent) {
  const auto store = rendezvous.store_for(name);
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = rendezvous.timeout();
  options->group_name = name;
  options->global_ranks_in_group.assign(members.world_ranks.begin(), members.world_ranks.end());
  if (parent) {
    options->split_from = c10::dynamic_intrusive_pointer_cast<c10d::ProcessGroupNCCL>(
        parent->getBackend(device.type()));
    options->split_color = members.world_ranks[0];
  }

  // The order matters. setBackend overwrites the backend's bound device with the group's, and a
  // backend with none makes its communicator, and a context, on GPU 0.
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, members.rank, members.size());
  group->setBoundDeviceId(device);
  const auto nccl =
      c10::make_intrusive<c10d::ProcessGroupNCCL>(store, members.rank, members.size(), options);
  group->setDefaultBackend(c10d::ProcessGroup::NCCL);
  group->setBackend(device.type(), c10d::ProcessGroup::NCCL, nccl);
  try {
    nccl->eagerConnectSingleDevice(device);
  } catch (const c10::DistBackendError& error) {
    throw PeerError("NCCL cannot start on {}; NCCL_DEBUG=INFO shows more. {}", device.str(),
                    error.what_without_backtrace());
  }
  return group;
}

std::string nccl_version() { return c10d::getNcclVersion(); }

}  // namespace ddplaunch
