#include "worker/snapshot/peers.h"

#include <cstring>
#include <utility>

#include "proto/snapshot_memory.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {
namespace {

// GLOO_SOCKET_IFNAME leaves the address to Gloo. The route to the store then serves here.
std::string address_for_snapshots(const Rendezvous& rendezvous) {
  const auto given = rendezvous.own_address();
  for (const std::string& address : resolve(given.value_or(rendezvous.info().master_addr))) {
    if (const auto own = given ? address : own_address_towards(address)) return *own;
  }
  return kLoopbackAddress;
}

}  // namespace

SnapshotPeers::SnapshotPeers(World& world, const FileDescriptor& file, NodeMemory::Spare spare)
    : info_(world.info()), key_(proto::read_snapshot_key(file)), copies_(file, std::move(spare)) {
  Node own;
  std::vector<SnapshotPart> parts;
  if (info_.local_rank == 0) {
    own = {.ranks = info_.local_world_size, .host = host_name()};
    parts = copies_.list();
  }
  if (info_.local_rank == 0 && info_.local_world_size < info_.world_size) {
    // If this fails, the other nodes cannot connect, and the job goes on without snapshots.
    Listener listener = try_to_listen(own.address = address_for_snapshots(world.rendezvous()), 0);
    own.port = listener.port;
    if (listener.socket) server_.emplace(std::move(listener), file, key_);
  }
  const std::vector<Node> of_ranks = all_gather_object(world.group(), own);
  // All nodes run the same version, so the parts' bytes serve as they are.
  const std::vector<std::string> listings =
      all_gather(world.group(), std::string(reinterpret_cast<const char*>(parts.data()),
                                            parts.size() * sizeof(SnapshotPart)));
  std::vector<std::string> hosts;
  for (std::size_t rank = 0; rank < of_ranks.size(); ++rank) {
    if (of_ranks[rank].ranks == 0) continue;
    const auto node = static_cast<int>(nodes_.size());
    if (std::cmp_less_equal(rank, info_.rank)) own_node_ = node;
    nodes_.push_back(of_ranks[rank]);
    hosts.push_back(of_ranks[rank].host);
    for (std::size_t at = 0; at < listings[rank].size(); at += sizeof(SnapshotPart)) {
      std::memcpy(&held_.emplace_back(HeldPart{node}).part, &listings[rank][at],
                  sizeof(SnapshotPart));
    }
  }
  source_node_ = static_cast<int>(
      (static_cast<std::size_t>(own_node_) + nodes_.size() - distance_of_copies(hosts)) %
      nodes_.size());
}

SnapshotPeers::~SnapshotPeers() {
  if (source_) source_->interrupt();
}

std::shared_ptr<SnapshotClient> SnapshotPeers::connect(int node) const {
  const Node& peer = nodes_.at(static_cast<std::size_t>(node));
  return std::make_shared<SnapshotClient>(peer.address, peer.port, key_);
}

void SnapshotPeers::start_to_copy(const SnapshotFacts& snapshot) {
  const int ranks = nodes_.at(static_cast<std::size_t>(source_node_)).ranks;
  if (source_node_ == own_node_ || info_.local_rank >= ranks) return;
  std::exception_ptr unconnected;
  try {
    if (!source_) source_ = connect(source_node_);
  } catch (const Error&) {
    unconnected = std::current_exception();
  }
  copying_ = std::async(std::launch::async, [this, snapshot, ranks, unconnected] {
    if (unconnected) std::rethrow_exception(unconnected);
    const auto start = std::chrono::steady_clock::now();
    for (int rank = info_.local_rank; rank < ranks; rank += info_.local_world_size) {
      for (const auto kind : {SnapshotPart::kShared, SnapshotPart::kOwn}) {
        copy({.facts = snapshot, .local_rank = rank, .kind = kind});
      }
    }
    return std::chrono::steady_clock::now() - start - copies_.take_time_of_growth();
  });
}

void SnapshotPeers::copy(SnapshotPart wanted) {
  SnapshotPart part;
  source_->read(NodeMemory::header_of(wanted), {reinterpret_cast<char*>(&part), sizeof part});
  if (!part.is_whole || part.facts != wanted.facts) {
    throw Error("a peer lacks its part of a snapshot");
  }
  part.is_copy = true;
  source_->read(NodeMemory::start_of(wanted), copies_.begin(part));
  copies_.finish(part);
}

bool SnapshotPeers::is_copying() const {
  return copying_.valid() &&
         copying_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

std::chrono::nanoseconds SnapshotPeers::finish_copying() {
  return copying_.valid() ? copying_.get() : std::chrono::nanoseconds();
}

}  // namespace ddplaunch
