#pragma once

#include <ddplaunch/options.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "worker/graph/model.h"
#include "worker/graph/turns.h"
#include "worker/parallel/buffer_sync.h"
#include "worker/parallel/parameter.h"
#include "worker/parallel/reducer.h"

namespace ddplaunch {

// One module, kept equal on all ranks. DataParallel leads it through each backward.
class Replica {
 public:
  // For each parameter, whether the loss reaches it.
  using Reach = std::vector<bool>;

  // Collective. Checks the model against rank 0's, moves it and copies rank 0's values.
  Replica(Model model, const ReplicaOptions& options, Group& group, BucketQueue& queue);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;

  const std::vector<Parameter>& parameters() const { return parameters_; }
  bool finds_unused() const { return options_.find_unused; }
  bool checks_drift() const { return options_.check_drift; }
  // Those of which each rank keeps its own.
  std::vector<NamedTensor> local_buffers() const;
  bool holds_shares() const;

  // Catches up with what the trainer has done since the last backward. Throws if it was harmful.
  void inspect();

  // A backward that does not sync. Its gradients count as a mean over `call_weight`, of which
  // `weight` is this rank's. Returns the factor for them.
  double begin_accumulation(const Reach& reach, std::int64_t weight, std::int64_t call_weight);
  void end_accumulation(const Reach& reach);

  // A backward that syncs. Before it, the ranks add up their ballots.
  std::size_t ballot_size() const;
  void fill_ballot(std::span<std::int64_t> ballot, const Reach& reach, std::int64_t weight,
                   bool wants_reduction) const;
  static bool is_elected(std::span<const std::int64_t> tally);
  // A rank gets a piece of a shard's gradient if any rank's loss reaches it.
  void reach_shards_alike(std::span<const std::int64_t> tally, Reach& reach) const;
  void expect_deliveries(const Reach& reach, double scale, Turns& turns) const;
  // Collective. Returns the factor for this loss's gradients.
  double begin_reduction(std::span<const std::int64_t> tally, const Reach& reach,
                         const at::Tensor& loss, std::int64_t weight, std::int64_t call_weight);
  // The parameters that must be given zeros, because the reducer waits for every one.
  std::vector<at::Tensor> unreached_by(const Reach& reach) const;
  BucketQueue::Source bucket_source() const { return reducer_.get(); }
  // Collective, once the buckets have been reduced.
  void end_reduction(std::span<const std::int64_t> tally);
  // In place of all that, when no rank wanted a reduction.
  void sit_out();

  void expect_gradients(std::optional<double> scale);

 private:
  // The calls that have not synced since the last reduction.
  struct Window {
    std::int64_t weight = 0;
    std::int64_t unit_weight = 0;  // .grad() holds Σ weight·gradient / unit_weight.
  };

  std::vector<bool> trainable_now() const;
  std::vector<c10::Device> devices_in_use() const;
  void require_no_tie_to_a_block() const;
  void require_same_model_as_main() const;
  void require_all_used(const Reach& reach) const;
  void build_reducer(const at::Tensor& loss);

  Model model_;
  ReplicaOptions options_;
  const Group& group_;
  BucketQueue& queue_;
  std::vector<Parameter> parameters_;
  std::vector<bool> trainable_;  // As it was when reducer_ was built.
  bool votes_on_use_;            // Whether a ballot says which parameters are used.
  bool has_laid_out_ = false;
  std::unique_ptr<Reducer> reducer_;  // Null until then, or if no gradient is dense.
  BufferSync buffer_sync_;
  Window window_;
};

}  // namespace ddplaunch
