#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/comm/process_group.h"

namespace ddplaunch {

// Gives each rank different random numbers, and offers one stream that is equal on all ranks.
class RandomStreams {
 public:
  explicit RandomStreams(const ProcessGroup& group);

  // Collective. Rank 0's seed counts, so seeding from the clock is safe.
  void seed(std::uint64_t seed);
  std::uint64_t last_seed() const { return seed_; }
  const at::Generator& shared_generator() const { return shared_; }

  // The host's generator, and then those of this rank's devices.
  std::vector<at::Generator> own_generators() const;
  // For a job that resumes at `step`. Gives this rank streams that no rank has used. The checkpoint
  // then overwrites the streams that it has stored.
  void resume(std::uint64_t seed, std::int64_t step);

  // A digest of the device's generator if it has been drawn from since the last call, or else 0.
  std::int64_t digest_if_drawn();
  // Warns, once in a job, if the sum of the ranks' digests shows that they are all equal.
  void warn_if_equal(std::int64_t own_digest, std::int64_t sum_of_digests);

 private:
  const ProcessGroup& group_;
  std::uint64_t seed_ = 0;
  at::Generator shared_;
  std::optional<std::int64_t> last_digest_;
  bool warned_ = false;
};

}  // namespace ddplaunch
