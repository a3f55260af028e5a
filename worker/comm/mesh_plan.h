#pragma once

#include <ddplaunch/options.h>

#include <string>
#include <vector>

// Decides which ranks form a node, and where each rank is in the mesh. Nothing here communicates.
namespace ddplaunch {

struct RankPlace {
  std::string machine;
  int local_rank = 0;
};

// Each rank's node, numbered in the order of the ranks. A machine has several nodes if several
// launchers run on it. A node's ranks need not be neighbours, as Slurm may deal them out in turn.
std::vector<int> number_nodes(const std::vector<RankPlace>& places);

// The ranks of each node that has any, in the order of their first ranks.
std::vector<std::vector<int>> ranks_by_node(const std::vector<int>& node_of_rank);

// Sizes along the axes of a mesh, or one rank's coordinates.
struct MeshPoint {
  int replicate = 0;
  int shard = 0;
  int tensor = 0;

  bool operator==(const MeshPoint&) const = default;
};

// Fills in the sizes that are 0. Throws a usage Error unless the result has every rank once.
MeshPoint mesh_shape(const MeshOptions& options, const std::vector<int>& node_of_rank);

// The ranks fill the mesh node by node, and the tensor axis first.
MeshPoint mesh_coordinates(const MeshPoint& shape, const std::vector<int>& node_of_rank, int rank);

}  // namespace ddplaunch
