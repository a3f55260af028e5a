#pragma once

#include <ddplaunch/sampling.h>

#include <optional>
#include <vector>

#include "worker/comm/mesh.h"
#include "worker/data/batch_sampler.h"
#include "worker/data/batch_source.h"

namespace ddplaunch {

// The batches of a dataset with random access. Every rank computes the epoch's order by itself.
class IndexedSource final : public BatchSource {
 public:
  // Collective. Throws a usage Error for options that cannot work.
  IndexedSource(const DeviceMesh& mesh, const detail::IndexedDataset& dataset,
                const LoaderOptions& options, const SamplingOptions& sampling, std::uint64_t seed);

  std::int64_t count_steps(std::int64_t epoch) override;
  EpochPosition start_of_epoch() const override { return {.samples = batching_.samples}; }
  EpochPosition start_pass(const PassInfo& pass,
                           const std::optional<EpochPosition>& resumed) override;
  std::shared_ptr<PendingBatch> plan_next() override;
  void end_pass() override;

  const Batching& batching() const { return batching_; }
  // Whether the seed has any effect.
  bool uses_seed() const;
  // The dataset's size when the loader was made.
  std::size_t first_samples() const { return first_samples_; }
  void restore(std::uint64_t seed, bool always_uses_table);

 private:
  class Pending;

  void agree_on_size(std::optional<std::size_t> samples);
  std::optional<std::uint64_t> agree_on_order(EpochOrder& order) const;

  const ProcessGroup& world_;
  const ProcessGroup& group_;  // The ranks that divide a batch.
  detail::IndexedDataset dataset_;
  LoaderOptions options_;
  Batching batching_;
  std::size_t first_samples_ = 0;
  std::vector<detail::Fetch> readers_;

  std::uint64_t seed_of_samples_ = 0;
  EpochPosition start_;
  std::unique_ptr<EpochOrder> order_;  // Null outside a pass.
  std::unique_ptr<BatchSampler> sampler_;
};

// Batches of torch::data::Example<>, made from the rows of two tensors.
detail::IndexedDataset tensor_dataset(const at::Tensor& data, const at::Tensor& targets);

}  // namespace ddplaunch
