#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ddplaunch/captured_step.h>
#include <ddplaunch/checkpoints.h>
#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/indexed_dataset.h>
#include <ddplaunch/detail/stream_dataset.h>
#include <ddplaunch/forked_rng.h>
#include <ddplaunch/group.h>
#include <ddplaunch/loader.h>
#include <ddplaunch/options.h>
#include <ddplaunch/precision.h>
#include <ddplaunch/sampling.h>
#include <ddplaunch/stream.h>
#include <torch/data/example.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ddplaunch {

class Context;
namespace detail {
struct Runtime;
Runtime& runtime_of(const Context& ctx);
}  // namespace detail

// This process's place in the job. Use it from one thread at a time, until the trainer returns.
//
// Every rank must make the calls marked "collective", in the same order. Failures are thrown as
// std::exception; let them leave the trainer, and the job ends with their message.
class DDPLAUNCH_API Context {
 public:
  explicit Context(detail::Runtime& runtime) : runtime_(&runtime) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  int rank() const;  // From 0 to world_size() - 1.
  int world_size() const;
  int local_rank() const;  // Among the ranks of this node.
  bool is_main() const { return rank() == 0; }
  // A GPU's device always has an index. Any thread may call this, which makes the device current.
  torch::Device device() const;

  const std::vector<std::string>& args() const;  // Without the trainer's name.
  int argc() const;
  char** argv() const;  // With the trainer's name first, as main() gets them.

  // Collective, and rank 0's `seed` counts. Rank 0 then draws what torch::manual_seed(seed) gives,
  // and every other rank draws different numbers. The ranks of one tensor group draw the same.
  void seed(std::uint64_t seed);
  // A host generator that starts equal on all ranks. It stays equal while all make the same draws.
  at::Generator shared_generator() const;
  // A scope for dropout on a rank's part of a layer. Without a tensor axis it does nothing.
  [[nodiscard]] ForkedRng fork_rng();

  // Collective and in place, for tensors on the host or on device(). Autograd does not see them.
  void all_reduce(const torch::Tensor& tensor, Op op = Op::kSum);
  void broadcast(const torch::Tensor& tensor, int root = 0);
  // Collective. Each rank's tensor, in rank order. Their shapes may differ.
  std::vector<torch::Tensor> all_gather(const torch::Tensor& tensor);
  // The same two as part of a loss. Every rank's ctx.backward must then pass through the result,
  // and sends the gradients back to the ranks that they belong to. `op` is kSum or kMean.
  std::vector<torch::Tensor> all_gather_with_grad(const torch::Tensor& tensor);
  [[nodiscard]] torch::Tensor all_reduce_with_grad(const torch::Tensor& tensor, Op op = Op::kSum);
  // Collective. Returns when every rank has called it and its device is idle.
  void barrier();

  // Collective, with the same result on every rank. Integers are added exactly.
  template <std::integral Integer>
  std::int64_t sum(Integer value) {
    return sum_integers(static_cast<std::int64_t>(value));
  }
  double sum(double value);
  // A value with weight 0 is left out, even if it is NaN. If all are, the mean is NaN.
  double mean(double value, double weight = 1);
  bool any(bool flag);

  // Collective. The ranks with the same color form a group, in the order of their keys.
  [[nodiscard]] Group split(int color, int key);
  // Collective. Arranges the ranks for hybrid sharding and tensor parallelism. Call it at most
  // once, before any loader or model. Without it, all ranks are on the shard axis.
  Mesh init_mesh(const MeshOptions& options = {});

  // Collective, like wrapping a module in DistributedDataParallel. Moves the module to device(),
  // and copies rank 0's weights and buffers. Load weights and choose dtypes before this call.
  Replica& replicate(torch::nn::Module& module, const ReplicaOptions& options = {});
  Replica& replicate(const std::shared_ptr<torch::nn::Module>& module,
                     const ReplicaOptions& options = {});
  Replica& replicate(torch::jit::Module& module, const ReplicaOptions& options = {});
  template <class Contained>
  Replica& replicate(const torch::nn::ModuleHolder<Contained>& module,
                     const ReplicaOptions& options = {}) {
    return replicate(module.ptr(), options);
  }

  // Replaces loss.backward(), and is collective if options.sync. For each replica that the loss
  // reaches, it adds Σ weight·gradient / Σ weight to .grad(). The sums run over the ranks and the
  // preceding calls that did not sync. The next call may overwrite .grad(), so clone what you keep.
  void backward(const torch::Tensor& loss, const BackwardOptions& options = {});

  // Collective. Scales gradients down to a joint L2 norm of `max`, and returns the norm they had.
  double clip_grad_norm(const std::vector<torch::Tensor>& parameters, double max);
  // The same without a wait for the device. The norm is a float on device().
  torch::Tensor clip_grad_norm_on_device(const std::vector<torch::Tensor>& parameters, double max);
  // The same for the optimizer's parameters, and then its step. Our optimizers do both in one pass.
  torch::Tensor clip_and_step(torch::optim::Optimizer& optimizer, double max);

  // Returns a step that acts as `function`, and on GPUs replays it as a CUDA graph. The function
  // takes tensors, and its own code on the host runs only in some of the calls.
  template <class Function>
  CapturedStep<Function> capture(Function function) {
    return {new_step_graph(), std::move(function)};
  }

  // A scope for mixed precision on device(), in torch::kBFloat16 or kHalf. kFloat turns it off.
  [[nodiscard]] Autocast autocast(at::ScalarType dtype) const;
  // Collective. For training under autocast(torch::kHalf).
  [[nodiscard]] LossScaler loss_scaler(const LossScalerOptions& options = {});

  // Collective, to check that the ranks agree on the size and the options. Takes any LibTorch
  // dataset with random access, and stacks samples that it has not collated itself.
  template <class Dataset>
  Loader<detail::BatchOf<Dataset>> loader(Dataset dataset, const LoaderOptions& options,
                                          const SamplingOptions& sampling = {}) {
    return Loader<detail::BatchOf<Dataset>>(
        open_loader(detail::indexed_dataset(std::move(dataset)), options, sampling));
  }
  // The same, for samples along dimension 0 of two tensors.
  Loader<torch::data::Example<>> loader(const torch::Tensor& data, const torch::Tensor& targets,
                                        const LoaderOptions& options,
                                        const SamplingOptions& sampling = {});
  // The same, for shards that are read in order.
  template <class Sample>
  Loader<detail::BatchOfSamples<Sample>> loader(const ShardStream<Sample>& stream,
                                                const LoaderOptions& options,
                                                const StreamOptions& streaming = {}) {
    return Loader<detail::BatchOfSamples<Sample>>(
        open_loader(detail::stream_dataset(stream.collate(&detail::stack_or_list<Sample>),
                                           /*has_own_collate=*/false),
                    options, streaming));
  }
  template <class Sample, class Batch>
  Loader<Batch> loader(detail::CollatedStream<Sample, Batch> stream, const LoaderOptions& options,
                       const StreamOptions& streaming = {}) {
    return Loader<Batch>(open_loader(
        detail::stream_dataset(std::move(stream), /*has_own_collate=*/true), options, streaming));
  }

  // This rank's slice along `dim` of a global batch that every rank has, on device(). Only the
  // slice is copied. Takes tensors, Examples, and tuples, vectors and maps of them. Local.
  template <class Batch>
  Batch scatter(Batch batch, std::int64_t dim = 0) {
    scatter_parts(dim, [&](detail::Placer& placer) { detail::place<true>(batch, placer); });
    return batch;
  }

  // Collective. Creates the directory, which every rank must see, and locks it against other jobs.
  [[nodiscard]] Checkpoints checkpoints(const std::filesystem::path& directory,
                                        const CheckpointOptions& options = {});

  // Records a number for rank 0's next line of metrics. Local, and does not wait for the device.
  void log(std::string_view name, double value);
  void log(std::string_view name, const torch::Tensor& value);
  // The line then shows the weighted mean over steps and ranks. Weight 0 leaves the value out.
  void log(std::string_view name, double value, const detail::LossWeight& weight);
  void log(std::string_view name, const torch::Tensor& value, const detail::LossWeight& weight);

  // Collective. Call it last in each optimizer step. The ranks agree here to save, or to save and
  // throw Stopped.
  void step();
  std::int64_t steps() const;
  // Tells the progress line the total, for a loop that does not use epochs(). It stops nothing.
  void expect_steps(std::int64_t total);
  // Says that this rank is busy and not stuck. Call it in long work with no batch or collective.
  void heartbeat();

 private:
  friend detail::Runtime& detail::runtime_of(const Context& ctx);

  Group world() const;
  std::shared_ptr<detail::StepGraph> new_step_graph();
  std::int64_t sum_integers(std::int64_t value);
  std::unique_ptr<detail::BatchStream> open_loader(const detail::IndexedDataset& dataset,
                                                   const LoaderOptions& options,
                                                   const SamplingOptions& sampling);
  std::unique_ptr<detail::BatchStream> open_loader(detail::StreamDataset dataset,
                                                   const LoaderOptions& options,
                                                   const StreamOptions& streaming);
  void scatter_parts(std::int64_t dim, const std::function<void(detail::Placer&)>& visit);
  detail::Runtime& runtime() const;

  detail::Runtime* runtime_;
};

}  // namespace ddplaunch
