#pragma once

#include <ATen/record_function.h>

#include <exception>
#include <memory>
#include <string_view>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "common/error.h"
#include "common/settings.h"
#include "worker/comm/device_progress.h"
#include "worker/comm/lockstep.h"
#include "worker/comm/rendezvous.h"

namespace ddplaunch {

class ShmBackend;

// This rank's connections to the others: one for host tensors, and one for each of its GPUs.
class Group {
 public:
  // Collective. Connects the hosts. claim_devices then connects `device`, which must be pinned.
  Group(const Rendezvous& rendezvous, BackendKind backend, c10::Device device, Lockstep& lockstep);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  int rank() const { return rendezvous_.info().rank; }
  int size() const { return rendezvous_.info().world_size; }
  c10::Device device() const { return device_; }
  // device(), and then any more that a model is spread over.
  const std::vector<c10::Device>& devices() const { return devices_; }
  // What carries the tensors on device().
  BackendKind backend() const;
  // Null unless it carries the host's tensors.
  ShmBackend* shared_memory() const { return shared_memory_; }

  // Collective, for claim_devices. `devices` starts with devices().
  void connect(const std::vector<c10::Device>& devices);

  // Throws Error for a device that is not this rank's.
  const c10::intrusive_ptr<c10d::ProcessGroup>& for_tensors_on(c10::Device device) const;

  // Runs `exchange`, which begins one collective. `call` is the same on ranks that are in step.
  template <class Exchange>
  auto communicate(std::string_view call, Exchange exchange) const {
    lockstep_.begin(call);
    return await(exchange, call);
  }

  // The same for a collective whose tensors are on `device`.
  template <class Exchange>
  auto communicate(std::string_view call, c10::Device device, Exchange exchange) const {
    const std::uint64_t number = lockstep_.begin(call);
    if (device_progress_ && !device.is_cpu()) device_progress_->note_call(number, device);
    return await(exchange, call);
  }

  // Runs `wait`, which may block for the others, and reports what c10d throws as a PeerError.
  template <class Wait>
  auto await(Wait wait, std::string_view name_in_profiles = "waiting") const {
    RECORD_USER_SCOPE(std::string(name_in_profiles));
    const Lockstep::Waiting waiting(lockstep_);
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
    return rendezvous_.store_for(user);
  }

  const Lockstep& lockstep() const { return lockstep_; }
  void note_progress();

  // Closes the host's connections, so that a rank that still waits for this one fails at once.
  void hang_up();
  // The orderly end, once all ranks have finished.
  void shut_down();

 private:
  [[noreturn]] static void throw_as_peer_error(const std::exception& error);

  const Rendezvous& rendezvous_;
  Lockstep& lockstep_;
  c10::Device device_;
  bool uses_nccl_;
  std::vector<c10::Device> devices_;
  c10::intrusive_ptr<c10d::ProcessGroup> host_group_;
  std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> nccl_groups_;  // One for each of devices_.
  ShmBackend* shared_memory_ = nullptr;              // Owned by host_group_, if it is in use.
  std::unique_ptr<DeviceProgress> device_progress_;  // Null on CPUs, and with no other rank.
};

// As in "broadcast (from 0) of 8 x Float".
std::string describe_call(std::string_view collective, const at::Tensor& tensor);

}  // namespace ddplaunch
