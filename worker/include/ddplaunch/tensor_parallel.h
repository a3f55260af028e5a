#pragma once

#include <ddplaunch/context.h>
#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/sharded_module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/options/loss.h>

#include <cstdint>
#include <memory>

// Layers that are divided over the mesh's tensor axis. Each takes over the parameters of an
// ordinary layer, under the same names, and keeps this rank's part of rank 0's values. So
// initialize those first, and then use only the new layer. Without a tensor axis, each acts as the
// ordinary layer.
//
// The constructors are collective. The other calls are collective over the tensor group.
namespace ddplaunch {

namespace detail {

struct ParallelLayerState;

class DDPLAUNCH_API ParallelLayer : public ModuleOfShards {
 public:
  at::Tensor weight;
  at::Tensor bias;  // Undefined if the layer has none.

 protected:
  ParallelLayer(Context& ctx, const char* name, const torch::nn::Module& layer);

  std::shared_ptr<ParallelLayerState> state_;
};

}  // namespace detail

// Takes the full input, and returns this rank's part of the output features.
class DDPLAUNCH_API ColumnParallelLinearImpl : public detail::ParallelLayer {
 public:
  ColumnParallelLinearImpl(Context& ctx, const torch::nn::Linear& layer,
                           const ParallelLinearOptions& options = {});
  at::Tensor forward(const at::Tensor& input);
};

// Takes this rank's part of the input features, and returns the full output.
class DDPLAUNCH_API RowParallelLinearImpl : public detail::ParallelLayer {
 public:
  RowParallelLinearImpl(Context& ctx, const torch::nn::Linear& layer,
                        const ParallelLinearOptions& options = {});
  at::Tensor forward(const at::Tensor& input);
};

// Holds this rank's part of the rows. It takes any indices, and returns their full rows.
class DDPLAUNCH_API ParallelEmbeddingImpl : public detail::ParallelLayer {
 public:
  ParallelEmbeddingImpl(Context& ctx, const torch::nn::Embedding& layer);
  at::Tensor forward(const at::Tensor& indices);
  // An output layer that is tied to this one. Like a ColumnParallelLinear, it returns a part.
  at::Tensor logits(const at::Tensor& hidden);
};

namespace detail {

// A holder's own constructor cannot take options in braces.
template <class Layer>
struct ParallelLinearHolder : torch::nn::ModuleHolder<Layer> {
  using torch::nn::ModuleHolder<Layer>::ModuleHolder;
  ParallelLinearHolder(Context& ctx, const torch::nn::Linear& layer,
                       const ParallelLinearOptions& options)
      : torch::nn::ModuleHolder<Layer>(std::make_shared<Layer>(ctx, layer, options)) {}
};

}  // namespace detail

using ColumnParallelLinear = detail::ParallelLinearHolder<ColumnParallelLinearImpl>;
using RowParallelLinear = detail::ParallelLinearHolder<RowParallelLinearImpl>;
TORCH_MODULE(ParallelEmbedding);

// The cross-entropy of the full logits, which it never gathers. `logits` is this rank's part of
// [samples, classes], as a ColumnParallelLinear without options gives it. `targets` has the class
// of each sample.
DDPLAUNCH_API at::Tensor parallel_cross_entropy(
    Context& ctx, const at::Tensor& logits, const at::Tensor& targets, std::int64_t classes,
    const torch::nn::CrossEntropyLossOptions& options = {});

// Joins the ranks' parts along the last dimension, as part of a loss or not.
DDPLAUNCH_API at::Tensor gather_features(Context& ctx, const at::Tensor& part);

}  // namespace ddplaunch
