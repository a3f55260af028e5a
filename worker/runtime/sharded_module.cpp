#include <ddplaunch/context.h>
#include <ddplaunch/detail/sharded_module.h>
#include <malloc.h>

#include "worker/comm/collectives.h"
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
    mirror(**item, weights,
           *image.register_module(item.key(), std::make_shared<ModuleOfShards>((*item)->name())));
  }
}

at::Tensor gather_to_host(const ShardSpec& sharding, const at::Tensor& shard) {
  sharding.group.checker().begin(
      "torch::save of a Sharded block, which every rank must call, as for export_weights");
  at::Tensor full = at::empty(sharding.shape, shard.dtype());
  start_all_gather(sharding.group, "torch::save", {shard.variable_data().view(-1).cpu()},
                   {full.numel()})({full});
  return full;
}

}  // namespace

// NOLINTBEGIN(misc-no-recursion): modules hold modules.
void ModuleOfShards::save(torch::serialize::OutputArchive& archive) const {
  for (const auto& item : named_parameters(/*recurse=*/false)) {
    const ShardSpec* sharding = ParameterRegistry::active().fsdp_sharding_of(*item);
    archive.write(item.key(),
                  sharding == nullptr
                      ? *item
                      : gather_to_host(*sharding, *item).requires_grad_(item->requires_grad()));
  }
  for (const auto& item : named_buffers(/*recurse=*/false)) {
    archive.write(item.key(), *item, /*is_buffer=*/true);
  }
  for (const auto& item : named_children()) {
    torch::serialize::OutputArchive of_child(archive.compilation_unit());
    (*item)->save(of_child);
    archive.write(item.key(), of_child);
  }
}

void ModuleOfShards::load(torch::serialize::InputArchive& archive) {
  for (auto& item : named_parameters(/*recurse=*/false)) {
    const ShardSpec* found = ParameterRegistry::active().fsdp_sharding_of(*item);
    if (found == nullptr) {
      archive.read(item.key(), *item);
      continue;
    }
    const ShardSpec& sharding = *found;
    at::Tensor stored;
    archive.read(item.key(), stored);
    const bool is_full = stored.sizes() == sharding.shape;
    // With version 0.3, each rank's torch::save wrote that rank's shard.
    if (!is_full && stored.sizes() != at::IntArrayRef(sharding.range.count)) {
      throw Error("{} is {} in the file. Build the module with the file's sizes.", sharding.name(),
                  stored.sizes().vec());
    }
    item->detach().copy_(sharding.as_shard(is_full ? local_shard(sharding.group, stored) : stored));
  }
  for (auto& item : named_buffers(/*recurse=*/false)) {
    archive.read(item.key(), *item, /*is_buffer=*/true);
  }
  for (const auto& item : named_children()) {
    torch::serialize::InputArchive of_child;
    // The block's own save leaves out children that have no state, such as Functional.
    if (archive.try_read(item.key(), of_child) || !(*item)->parameters().empty()) {
      (*item)->load(of_child);
    }
  }
}
// NOLINTEND(misc-no-recursion)

ShardedModule::ShardedModule(Context& ctx, std::shared_ptr<torch::nn::Module> block)
    : ModuleOfShards(fmt::format("Sharded<{}>", block->name())),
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

void ShardedModule::run(const Forward& forward) {
  adopt_thread(weights_->group().device());
  fsdp_->run_forward(weights_, forward);
}

}  // namespace ddplaunch::detail
