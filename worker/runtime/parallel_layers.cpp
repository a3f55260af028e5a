#include <ddplaunch/tensor_parallel.h>
#include <fmt/ranges.h>
#include <malloc.h>
#include <torch/nn/functional/embedding.h>
#include <torch/nn/functional/loss.h>

#include "worker/autograd/collectives.h"
#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/runtime/runtime.h"
#include "worker/tensor_parallel/operators.h"

namespace ddplaunch {

struct detail::ParallelLayerState {
  Runtime& runtime;
  const ProcessGroup* group;  // Null without a tensor axis.
  std::string title;          // For errors.
  Partition partition{};      // Of the weight.
  torch::nn::functional::EmbeddingFuncOptions embedding{};
  InputCheck input_check{};
  InputCheck index_check{};

  // Collective. Divides `dim` of each tensor that is defined.
  void divide(const Tensors& tensors, std::int64_t dim, const ParallelLinearOptions& options);
  at::Tensor column_output(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias);

 private:
  void require_divisible(std::int64_t length, const ParallelLinearOptions& options) const;
  void keep_own_partition(const at::Tensor& tensor, std::int64_t dim,
                          const ParallelLinearOptions& options) const;
};

void detail::ParallelLayerState::require_divisible(std::int64_t length,
                                                   const ParallelLinearOptions& options) const {
  const auto [unit, fused] = options;
  if (unit < 1 || fused < 1 || length % fused != 0 || length / fused % unit != 0) {
    throw Error(kExitUsage,
                "{} has {} features to divide, and got multiple_of = {} and fused = {}. Give "
                "numbers from 1 up, whose product is a factor of that.",
                title, length, unit, fused);
  }
  if (group == nullptr || length / fused / unit >= group->size()) return;
  throw Error(kExitUsage,
              "{} can be divided into at most {} parts, but the mesh's tensor axis has {} ranks. "
              "Make that axis smaller, or keep the ordinary layer.",
              title, length / fused / unit, group->size());
}

void detail::ParallelLayerState::keep_own_partition(const at::Tensor& tensor, std::int64_t dim,
                                                    const ParallelLinearOptions& options) const {
  ParameterRegistry& registry = runtime.registry;
  const Layout layout = registry.layout_of(tensor);
  std::vector<Partition> of_ranks;
  of_ranks.reserve(static_cast<std::size_t>(group->size()));
  for (int rank = 0; rank < group->size(); ++rank) {
    of_ranks.push_back(Partition::of_rank(layout.full_shape(tensor).vec(), dim, rank, group->size(),
                                          options.multiple_of, options.fused));
  }
  if (layout.partition != nullptr) {
    if (layout.partition->of_ranks == of_ranks) return;
    throw Error(
        "{} has a weight that {} has divided in another way. Tie a weight only between layers "
        "that divide it alike, as ParallelEmbedding and ColumnParallelLinear do.",
        title, layout.partition->gradient_guard->name);
  }
  broadcast_from_main(runtime.group, {tensor});
  const auto own = static_cast<std::size_t>(group->rank());
  tensor.set_data(of_ranks[own].take_from(tensor.detach()));
  tensor.mutable_grad().reset();
  registry.add_partitioned(
      tensor, {std::move(of_ranks), own,
               c10::make_intrusive<ShardGuard>(ShardGuard::Kind::kFsdpGradient, title)});
}

void detail::ParallelLayerState::divide(const Tensors& tensors, std::int64_t dim,
                                        const ParallelLinearOptions& options) {
  const ParameterRegistry& registry = runtime.registry;
  const at::Tensor& weight = tensors[0];
  if (guard_of(weight) != nullptr || registry.place_of(weight)) {
    throw Error("{} is sharded or replicated already. Make the parallel layer before that.", title);
  }
  require_same_as_main(
      runtime.group,
      {title, toString(weight.scalar_type()),
       fmt::format("multiple_of = {} and fused = {}", options.multiple_of, options.fused)},
      "a parallel layer", "Build the same layers on every rank, in one order.");
  const at::IntArrayRef shape = registry.layout_of(weight).full_shape(weight);
  require_divisible(shape[static_cast<std::size_t>(dim)], options);
  if (group == nullptr) return;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) keep_own_partition(tensor, dim, options);
  }
  partition = registry.layout_of(weight).partition->own();
  malloc_trim(0);  // glibc seldom fits the next layer into the gap that this one has left.
}

at::Tensor detail::ParallelLayerState::column_output(const at::Tensor& input,
                                                     const at::Tensor& weight,
                                                     const at::Tensor& bias) {
  if (group == nullptr) return at::linear(input, weight, bias);
  adopt_thread(group->device());
  input_check.run(*group, input, "the input of " + title);
  runtime.random.on_column_layer();
  return at::linear(input, weight, bias);
}

detail::ParallelLayer::ParallelLayer(Context& ctx, const char* name, const torch::nn::Module& layer)
    : ModuleOfShards(name) {
  Runtime& runtime = runtime_of(ctx);
  // The members may have been assigned other tensors than those that the layer has registered.
  const auto* linear = layer.as<torch::nn::Linear>();
  const at::Tensor& its_weight =
      linear != nullptr ? linear->weight : layer.as<torch::nn::Embedding>()->weight;
  weight = register_parameter("weight", its_weight, its_weight.requires_grad());
  if (linear != nullptr && linear->bias.defined()) {
    bias = register_parameter("bias", linear->bias, linear->bias.requires_grad());
  }
  state_ = std::make_shared<ParallelLayerState>(
      runtime, runtime.world.use_mesh().tensor(),
      fmt::format("a {} of shape {}", name,
                  runtime.registry.layout_of(weight).full_shape(weight).vec()));
  Module::train(layer.is_training());
}

ColumnParallelLinearImpl::ColumnParallelLinearImpl(Context& ctx, const torch::nn::Linear& layer,
                                                   const ParallelLinearOptions& options)
    : ParallelLayer(ctx, "ColumnParallelLinear", *layer) {
  state_->divide({weight, bias}, 0, options);
}

at::Tensor ColumnParallelLinearImpl::forward(const at::Tensor& input) {
  return state_->column_output(input, weight, bias);
}

RowParallelLinearImpl::RowParallelLinearImpl(Context& ctx, const torch::nn::Linear& layer,
                                             const ParallelLinearOptions& options)
    : ParallelLayer(ctx, "RowParallelLinear", *layer) {
  state_->divide({weight}, 1, options);
  // The layer may be used before ctx.replicate, or without it.
  if (state_->group != nullptr && bias.defined()) {
    broadcast_from_main(state_->runtime.group, {bias});
  }
}

at::Tensor RowParallelLinearImpl::forward(const at::Tensor& input) {
  const ProcessGroup* group = state_->group;
  if (group == nullptr) return at::linear(input, weight, bias);
  if (input.dim() == 0 || input.size(-1) != weight.size(1)) {
    throw Error(
        "{} got an input of shape {}, but this rank has {} of its input features. Give it a part "
        "from a ColumnParallelLinear, and give both layers the same multiple_of.",
        state_->title, input.sizes().vec(), weight.size(1));
  }
  adopt_thread(group->device());
  state_->runtime.random.on_row_layer();
  const at::Tensor sum = sum_over_tensor_group(*group, at::linear(input, weight));
  return bias.defined() ? sum + bias.to(sum.dtype()) : sum;  // Under autocast the two differ.
}

ParallelEmbeddingImpl::ParallelEmbeddingImpl(Context& ctx, const torch::nn::Embedding& layer)
    : ParallelLayer(ctx, "ParallelEmbedding", *layer) {
  const torch::nn::EmbeddingOptions& options = layer->options;
  if (options.max_norm() || options.scale_grad_by_freq() || options.sparse()) {
    throw Error(kExitUsage,
                "ParallelEmbedding has none of the options max_norm, scale_grad_by_freq and "
                "sparse. Turn them off, or keep the ordinary Embedding.");
  }
  state_->embedding.padding_idx(options.padding_idx());
  state_->divide({weight}, 0, {});
}

at::Tensor ParallelEmbeddingImpl::forward(const at::Tensor& indices) {
  const ProcessGroup* group = state_->group;
  if (group == nullptr) return torch::nn::functional::embedding(indices, weight, state_->embedding);
  adopt_thread(group->device());
  state_->index_check.run(*group, indices, "the input of " + state_->title);
  // The Embedding has made a negative padding index positive.
  return parallel_embedding(*group, weight, state_->partition.ranges[0],
                            state_->embedding.padding_idx().value_or(-1), indices);
}

at::Tensor ParallelEmbeddingImpl::logits(const at::Tensor& hidden) {
  return state_->column_output(hidden, weight, {});
}

at::Tensor parallel_cross_entropy(Context& ctx, const at::Tensor& logits, const at::Tensor& targets,
                                  std::int64_t classes,
                                  const torch::nn::CrossEntropyLossOptions& options) {
  detail::Runtime& runtime = detail::runtime_of(ctx);
  const ProcessGroup* group = runtime.world.use_mesh().tensor();
  const int ranks = group != nullptr ? group->size() : 1;
  const Partition::Range own =
      Partition::of_rank({classes}, 0, group != nullptr ? group->rank() : 0, ranks).ranges[0];
  if (classes < ranks || targets.dim() != 1 || targets.scalar_type() != at::kLong ||
      logits.sizes() != at::IntArrayRef{targets.size(0), own.length}) {
    throw Error(
        "parallel_cross_entropy got logits of shape {} and {} targets of shape {}, and this rank "
        "has {} of {} classes. Give it this rank's part of [samples, classes], and a Long target "
        "for each sample.",
        logits.sizes().vec(), toString(targets.scalar_type()), targets.sizes().vec(), own.length,
        classes);
  }
  if (group == nullptr) return torch::nn::functional::cross_entropy(logits, targets, options);
  const double smoothing = options.label_smoothing();
  if (smoothing < 0 || smoothing > 1 ||
      (options.weight().defined() && options.weight().sizes() != at::IntArrayRef(classes))) {
    throw Error(
        "parallel_cross_entropy needs a label_smoothing from 0 to 1, and either no weights or one "
        "for each of the {} classes.",
        classes);
  }
  runtime.random.forget_column_layer();
  runtime.target_check.run(*group, targets, "the target of parallel_cross_entropy");
  return cross_entropy_of_parts(*group, logits, own, classes, targets, options);
}

at::Tensor gather_features(Context& ctx, const at::Tensor& part) {
  refuse_in_captured_step("gather_features compares shapes on the host",
                          "Call it outside the function, or use parallel_cross_entropy.");
  detail::Runtime& runtime = detail::runtime_of(ctx);
  const ProcessGroup* group = runtime.world.use_mesh().tensor();
  if (group == nullptr) return part;
  runtime.random.forget_column_layer();
  return at::cat(gather_over_tensor_group(*group, part), -1);
}

}  // namespace ddplaunch
