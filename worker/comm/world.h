#pragma once

#include <deque>
#include <string>
#include <vector>

#include "worker/comm/mesh.h"
#include "worker/comm/mesh_plan.h"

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

  // Collective. The ranks with one color form a group, in the order of their keys. Errors call it
  // by its first rank and `name`.
  const ProcessGroup& split(int color, int key, const std::string& name);
  // All ranks are in the same number of groups.
  const std::deque<ProcessGroup>& groups() const { return groups_; }

  // The object stays the same, and init_mesh changes its groups.
  const DeviceMesh& mesh() const { return mesh_; }
  // For a user that keeps some of those groups, so that a later mesh would not reach it.
  const DeviceMesh& use_mesh();
  bool is_mesh_in_use() const { return is_mesh_in_use_; }
  // Collective. Returns the sizes of the axes.
  MeshPoint init_mesh(const MeshOptions& options);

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
  DeviceMesh mesh_;
  bool is_mesh_in_use_ = false;
};

}  // namespace ddplaunch
