#pragma once

#include <ATen/record_function.h>

#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"
#include "common/settings.h"
#include "worker/comm/backend.h"
#include "worker/comm/collective_checker.h"
#include "worker/comm/rendezvous.h"

namespace ddplaunch {

// Some or all of the ranks, and this rank's connections to them: one for host tensors, and one for
// each of its GPUs. World makes and owns the groups. collectives.h has the operations on them.
class ProcessGroup {
 public:
  // Collective. Connects the hosts. `device` must be pinned already.
  ProcessGroup(const Rendezvous& rendezvous, StatusReporter& status, GroupMembers members,
               BackendKind backend, c10::Device device);
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();

  int rank() const { return members_.rank; }
  int size() const { return members_.size(); }
  const GroupMembers& members() const { return members_; }
  int world_rank(int member) const {
    return members_.world_ranks.at(static_cast<std::size_t>(member));
  }
  // Whether this is rank 0 of the world.
  bool is_main() const { return world_rank(rank()) == 0; }
  c10::Device device() const { return devices_.front(); }
  // device(), followed by any other devices that a model is spread over.
  const std::vector<c10::Device>& devices() const { return devices_; }
  // The transport of the tensors on device().
  BackendKind backend_kind() const { return kind_; }
  // Throws Error for a device that is not this rank's.
  Backend& backend_for(c10::Device device) const;
  const CollectiveChecker& checker() const { return checker_; }

  // Runs start(backend, call), which begins one collective of tensors on `device`. `description`
  // must be equal on all members.
  template <class Start>
  auto communicate(std::string_view description, c10::Device device, Start start) const {
    const std::string call = begin_call(description, device);
    return await([&] { return start(backend_for(device), call); }, call);
  }

  // Runs `exchange`, in which only this rank and one other member take part.
  void communicate_with_one(const std::string& description,
                            const std::function<void()>& exchange) const;

  // Runs `wait`, which may block for other ranks. Turns what c10d throws into a PeerError.
  template <class Wait>
  auto await(const Wait& wait, std::string_view name_in_profiles = "waiting") const {
    RECORD_USER_SCOPE(std::string(name_in_profiles));
    const StatusReporter::Waiting waiting(status_);
    try {
      return wait();
    } catch (const Error&) {
      throw;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const std::exception& error) {
      throw_as_peer_error(error);
    }
  }

  c10::intrusive_ptr<c10d::Store> store_for(const std::string& user) const {
    return rendezvous_.store_for(members_.name + "/" + user);
  }

 private:
  friend class World;
  class DeviceProgress;

  // Collective over `world`, which is connected already unless it is this group. `devices` starts
  // with devices().
  void connect(const std::vector<c10::Device>& devices, const ProcessGroup& world);
  std::string with_name(std::string_view description) const;
  void close_host_connections();
  void shut_down();
  std::string begin_call(std::string_view description, c10::Device device) const;
  [[noreturn]] void throw_as_peer_error(const std::exception& error) const;

  const Rendezvous& rendezvous_;
  StatusReporter& status_;
  GroupMembers members_;
  CollectiveChecker checker_;
  BackendKind kind_ = BackendKind::kGloo;
  std::vector<c10::Device> devices_;
  std::unique_ptr<Backend> gloo_;
  std::unique_ptr<Backend> shared_memory_;           // Null if Gloo alone carries host tensors.
  std::vector<std::unique_ptr<Backend>> nccl_;       // One for each of devices_.
  std::unique_ptr<DeviceProgress> device_progress_;  // Null on CPUs, and in a group of one.
};

}  // namespace ddplaunch
