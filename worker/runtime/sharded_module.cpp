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

at::Tensor gather_to_host(const Layout& layout, const at::Tensor& own) {
  layout.mesh->world().checker().begin(
      "torch::save of a divided module, which every rank must call, as for export_weights");
  const at::Tensor full = at::empty(layout.full_shape(own), own.dtype());
  layout.gather(own, full, "torch::save");
  return full.requires_grad_(own.requires_grad());
}

void load_own_part(const Layout& layout, at::Tensor stored, const at::Tensor& own) {
  const auto [mesh, partition, sharding] = layout;
  // With version 0.3, each rank's torch::save wrote that rank's shard.
  const bool is_full = stored.sizes() == layout.full_shape(own);
  if (!is_full &&
      (partition != nullptr || stored.sizes() != at::IntArrayRef(sharding->range.count))) {
    throw Error("{} is {} in the file. Build the module with the file's sizes.", layout.name(),
                stored.sizes().vec());
  }
  stored = stored.detach();
  if (partition != nullptr) stored = partition->own().take_from(stored);
  if (sharding != nullptr) {
    stored = sharding->as_shard(is_full ? local_shard(sharding->group, stored) : stored);
  }
  own.detach().copy_(stored);
}

}  // namespace

// NOLINTBEGIN(misc-no-recursion): modules hold modules.
void ModuleOfShards::save(torch::serialize::OutputArchive& archive) const {
  for (const auto& item : named_parameters(/*recurse=*/false)) {
    const Layout layout = ParameterRegistry::active().layout_of(*item);
    archive.write(item.key(), layout.is_divided() ? gather_to_host(layout, *item) : *item);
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
    const Layout layout = ParameterRegistry::active().layout_of(*item);
    if (!layout.is_divided()) {
      archive.read(item.key(), *item);
      continue;
    }
    at::Tensor stored;
    archive.read(item.key(), stored);
    load_own_part(layout, stored, *item);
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
