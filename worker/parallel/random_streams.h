#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/comm/mesh.h"

namespace ddplaunch {

// Gives each rank different random numbers, and offers one stream that is equal on all ranks. The
// ranks of a tensor group act as one rank, since they compute the same activations.
class RandomStreams {
 public:
  explicit RandomStreams(const DeviceMesh& mesh);

  // Collective. Rank 0's seed counts, so seeding from the clock is safe.
  void seed(std::uint64_t seed);
  std::uint64_t last_seed() const { return seed_; }
  const at::Generator& shared_generator() const { return shared_; }

  // The host's generator, and then those of this rank's devices.
  std::vector<at::Generator> own_generators() const;
  // For a job that resumes at `step`. Gives this rank streams that no rank has used. The checkpoint
  // then overwrites the streams that it has stored.
  void resume(std::uint64_t seed, std::int64_t step);

  // Whether this rank's generators are the ones that its tensor group uses.
  bool leads_tensor_group() const {
    return mesh_.tensor() == nullptr || mesh_.tensor()->rank() == 0;
  }
  // Collective. Gives the other ranks of the group those generators' states.
  void follow_tensor_group() const;

  // As ForkedRng. Pass the result of the first to the second.
  Tensors fork();
  void end_fork(const Tensors& states);
  // Warns, once in a job, of a draw between a column- and a row-parallel layer that is in no fork.
  void on_column_layer();
  void on_row_layer();
  void forget_column_layer() { digest_at_column_layer_.reset(); }

  // A digest of the device's generator if it has been drawn from since the last call, or else 0.
  std::int64_t digest_if_drawn();
  // Warns, once in a job, if the sum of the ranks' digests shows that they are all equal.
  void warn_if_equal(std::int64_t own_digest, std::int64_t sum_of_digests);

 private:
  std::int64_t digest_of_generator() const;

  const DeviceMesh& mesh_;
  const ProcessGroup& group_ = mesh_.world();
  std::uint64_t seed_ = 0;
  at::Generator shared_;
  std::optional<std::int64_t> last_digest_;
  bool warned_ = false;
  std::optional<std::int64_t> digest_at_column_layer_;
  int row_layers_to_check_ = 256;
};

}  // namespace ddplaunch
