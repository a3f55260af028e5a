#pragma once

#include <deque>
#include <string>
#include <vector>

#include "worker/comm/process_group.h"

namespace ddplaunch {

// This rank's place in the job: the store, the rank's devices, and every group that it is in.
class World {
 public:
  // Blocks until all ranks have connected their hosts. Call claim_devices next. `device` must be
  // pinned. Rank 0 serves the store, on `store_socket` if that is open.
  World(const RankInfo& info, const Settings& settings, c10::Device device, StatusReporter& status,
        FileDescriptor store_socket);

  const RankInfo& info() const { return rendezvous_.info(); }
  Rendezvous& rendezvous() { return rendezvous_; }
  // The group of all ranks.
  const ProcessGroup& group() const { return groups_.front(); }

  // Collective. Makes `devices` this rank's own, and connects them. The list starts with
  // group().devices(). Throws a usage Error on every rank if two ranks would share a device.
  void claim_devices(const std::vector<c10::Device>& devices);

  // Collective over `parent`. Its ranks with one color form a group, in the order of their keys.
  const ProcessGroup& split(const ProcessGroup& parent, int color, int key);

  // Tells the launcher, and the ranks that wait for this one, that it is busy and not stuck.
  void heartbeat();

  // Makes a rank that still waits for this one fail at once.
  void close_host_connections();
  // Call it when all ranks have finished.
  void shut_down();

 private:
  StatusReporter& status_;
  BackendKind backend_;
  Rendezvous rendezvous_;
  std::deque<ProcessGroup> groups_;
};

}  // namespace ddplaunch
