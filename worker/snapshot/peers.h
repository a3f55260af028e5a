#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/comm/world.h"
#include "worker/snapshot/node_memory.h"
#include "worker/snapshot/transfer.h"

namespace ddplaunch {

// The job's nodes, as holders of snapshots. Each node keeps a copy of what only one other node has.
class SnapshotPeers {
 public:
  // Collective. This node's first rank starts to serve `file`.
  SnapshotPeers(World& world, const FileDescriptor& file, NodeMemory::Spare spare);
  SnapshotPeers(const SnapshotPeers&) = delete;
  SnapshotPeers& operator=(const SnapshotPeers&) = delete;
  ~SnapshotPeers();

  int own_node() const { return own_node_; }
  // What all nodes held when the attempt began.
  const std::vector<HeldPart>& held() const { return held_; }
  std::shared_ptr<SnapshotClient> connect(int node) const;

  // Copies this rank's share of the other node's parts, in the background. They must be whole.
  void start_to_copy(const SnapshotFacts& snapshot);
  bool is_copying() const;
  // Waits for that, and returns how long it took. Throws Error if it has failed.
  std::chrono::nanoseconds finish_copying();
  // No copy may be under way.
  void unmap() { copies_.unmap(); }

 private:
  struct Node {
    int ranks = 0;  // 0 in what a rank sends that is not its node's first.
    std::string host{};
    std::string address{};
    std::uint16_t port = 0;

    BOOST_DESCRIBE_CLASS(Node, (), (ranks, host, address, port), (), ())
  };

  void copy(SnapshotPart wanted);

  const RankInfo& info_;
  std::string key_;
  NodeMemory copies_;
  std::optional<SnapshotServer> server_;
  std::vector<Node> nodes_;
  int own_node_ = 0;
  int source_node_ = 0;
  std::vector<HeldPart> held_;
  std::shared_ptr<SnapshotClient> source_;
  std::future<std::chrono::nanoseconds> copying_;  // Last, because its thread uses the others.
};

}  // namespace ddplaunch
