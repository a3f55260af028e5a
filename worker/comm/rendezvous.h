#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "common/environment.h"
#include "common/file_descriptor.h"
#include "proto/status_table.h"

namespace ddplaunch {

// The ranks of one process group.
struct GroupMembers {
  proto::GroupId id;
  std::string name;  // For errors and for keys in the store. No other group has the same name.
  std::vector<int> world_ranks;
  int rank;  // This rank's index in world_ranks.

  int size() const { return static_cast<int>(world_ranks.size()); }
};

// The key-value store through which the ranks find each other, and learn that all have finished.
class Rendezvous {
 public:
  // Blocks until every rank has arrived. Rank 0 serves the store, on `socket` if that is open.
  Rendezvous(RankInfo info, std::chrono::milliseconds timeout, FileDescriptor socket);

  const RankInfo& info() const { return info_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  // The node of each rank, as number_nodes() gives it.
  const std::vector<int>& nodes() const { return nodes_; }
  // The ranks of all nodes that run on this rank's machine.
  int ranks_on_machine() const { return ranks_on_machine_; }
  // Where the other ranks can reach this one. If there is no result, Gloo chooses the address.
  std::optional<std::string> own_address() const;

  // A part of the store with its own prefix for keys.
  c10::intrusive_ptr<c10d::Store> store_for(const std::string& user) const;

  // Waits without a timeout until every rank has finished. Calls `if_kept_waiting` once if that
  // takes long. Returns every rank's `summary` on rank 0, and nothing on the other ranks.
  std::vector<std::string> finish(const std::string& summary,
                                  const std::function<void()>& if_kept_waiting);

  // Tells the others not to wait for this rank in finish().
  void finish_without_waiting(const std::string& summary);

 private:
  std::vector<std::string> keys_of_all_ranks(const std::string& stage) const;
  void await_arrivals();
  void find_nodes();

  RankInfo info_;
  std::chrono::milliseconds timeout_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::vector<int> nodes_;
  int ranks_on_machine_ = 0;
};

// Containers on two machines may have one name, so NCCL tells hosts apart by their boot ids too.
std::string machine_id();

// Serves a store on the listening `socket`, for a launcher whose ranks are no trainers. Returns
// when the other end of the pipe `until_closed` is closed.
void serve_store(FileDescriptor socket, const FileDescriptor& until_closed);

}  // namespace ddplaunch
