#include "worker/comm/mesh_plan.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>

#include "common/error.h"

namespace ddplaunch {

std::vector<int> number_nodes(const std::vector<RankPlace>& places) {
  struct Latest {
    int node;
    int local_rank;
  };
  std::map<std::string, Latest> by_machine;
  std::vector<int> nodes;
  nodes.reserve(places.size());
  int count = 0;
  for (const auto& [machine, local_rank] : places) {
    const auto found = by_machine.find(machine);
    const bool goes_on = found != by_machine.end() && local_rank > found->second.local_rank;
    nodes.push_back(goes_on ? found->second.node : count++);
    by_machine[machine] = {nodes.back(), local_rank};
  }
  return nodes;
}

std::vector<std::vector<int>> ranks_by_node(const std::vector<int>& node_of_rank) {
  std::map<int, std::size_t> places;
  std::vector<std::vector<int>> nodes;
  int rank = 0;
  for (const int node : node_of_rank) {
    const auto [place, is_new] = places.emplace(node, nodes.size());
    (is_new ? nodes.emplace_back() : nodes[place->second]).push_back(rank++);
  }
  return nodes;
}

MeshPoint mesh_shape(const MeshOptions& options, const std::vector<int>& node_of_rank) {
  const auto ranks = static_cast<int>(node_of_rank.size());
  const auto misfit = [&] {
    return Error(kExitUsage,
                 "ctx.init_mesh got replicate = {}, shard = {} and tensor = {}, but the job has {} "
                 "rank{}. The product of the three must be that number. Change the sizes, or "
                 "--nproc. A replicate or shard of 0 is chosen to fit.",
                 options.replicate, options.shard, options.tensor, ranks, ranks == 1 ? "" : "s");
  };
  auto [replicate, shard, tensor] = options;
  if (replicate < 0 || shard < 0 || tensor < 1 || ranks % tensor != 0) throw misfit();
  const int data = ranks / tensor;
  if (replicate == 0 && shard == 0) {
    int in_every_node = 0;
    for (const std::vector<int>& node : ranks_by_node(node_of_rank)) {
      in_every_node = std::gcd(in_every_node, static_cast<int>(node.size()));
    }
    shard = in_every_node % tensor == 0 ? in_every_node / tensor : 1;
  }
  if (replicate == 0) replicate = data / shard;
  if (shard == 0) shard = data / replicate;
  if (std::int64_t{replicate} * shard != data) throw misfit();
  return {replicate, shard, tensor};
}

MeshPoint mesh_coordinates(const MeshPoint& shape, const std::vector<int>& node_of_rank, int rank) {
  const auto own = node_of_rank.begin() + rank;
  const auto place =
      static_cast<int>(std::ranges::count_if(node_of_rank, [&](int node) { return node < *own; }) +
                       std::count(node_of_rank.begin(), own, *own));
  return {.replicate = place / shape.tensor / shape.shard,
          .shard = place / shape.tensor % shape.shard,
          .tensor = place % shape.tensor};
}

}  // namespace ddplaunch
