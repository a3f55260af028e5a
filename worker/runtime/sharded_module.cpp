#include <ddplaunch/context.h>
#include <ddplaunch/detail/sharded_module.h>
#include <malloc.h>

#include "worker/device/device.h"
#include "worker/runtime/runtime.h"

namespace ddplaunch::detail {
namespace {

// With the block's own names, a checkpoint or a weights file fits the model in any mode.
// NOLINTNEXTLINE(misc-no-recursion): modules hold modules.
void mirror(const torch::nn::Module& block, const FsdpBlock& weights, torch::nn::Module& image) {
  for (const auto& item : block.named_parameters(/*recurse=*/false)) {
    if (!item->defined()) continue;
    const at::Tensor& shard = weights.shard_for(*item);
    image.register_parameter(item.key(), shard, shard.requires_grad());
  }
  for (const auto& item : block.named_buffers(/*recurse=*/false)) {
    image.register_buffer(item.key(), *item);
  }
  for (const auto& item : block.named_children()) {
    mirror(
        **item, weights,
        *image.register_module(item.key(), std::make_shared<torch::nn::Module>((*item)->name())));
  }
}

}  // namespace

ShardedModule::ShardedModule(Context& ctx, std::shared_ptr<torch::nn::Module> block)
    : Module(fmt::format("Sharded<{}>", block->name())),
      block_(std::move(block)),
      fsdp_(&runtime_of(ctx).parallel.fsdp()),
      weights_(runtime_of(ctx).parallel.shard(*block_)) {
  malloc_trim(0);  // glibc seldom fits the next block into the gaps that this one has left.
  mirror(*block_, *weights_, *this);
  Module::train(block_->is_training());
}

void ShardedModule::train(bool on) {
  Module::train(on);
  block_->train(on);
}

void ShardedModule::run(const std::function<std::vector<at::Tensor*>()>& forward) {
  adopt_thread(weights_->group().device());
  fsdp_->run_forward(weights_, forward);
}

}  // namespace ddplaunch::detail
