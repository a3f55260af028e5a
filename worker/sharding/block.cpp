#include "worker/sharding/block.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "worker/comm/collectives.h"
#include "worker/graph/model.h"
#include "worker/sharding/division.h"

namespace ddplaunch {
namespace {

// A graph that saved a weight at any other version throws before it reads the freed memory.
constexpr std::int64_t kVersionWhileAbsent = std::numeric_limits<std::int32_t>::max();

void set_version(const at::Tensor& tensor, std::int64_t version) {
  // A copy shares its count with the tensor and all of its views.
  c10::VariableVersion(tensor.unsafeGetTensorImpl()->version_counter()).set_version(version);
}

void require_shardable(const at::Tensor& weight, const std::string& name) {
  if (const Mark* mark = mark_of(weight)) {
    throw Error(
        "{} is also {}, but a weight cannot be tied across sharded blocks. Put both of its users "
        "in one block, or leave both out of Sharded.",
        name, mark->name);
  }
  if (const Division* shard = shard_division_of(weight)) {
    throw Error("{} is sharded already, as {}. Do not put one Sharded inside another.", name,
                shard->name());
  }
  if (weight.layout() != at::kStrided || !weight.is_leaf()) {
    throw Error("{} is sparse, or computed from another tensor. Register a dense leaf.", name);
  }
}

}  // namespace

BlockWeights::BlockWeights(const torch::nn::Module& block, const Group& group, std::int64_t number)
    : group_(group), number_(number), name_(fmt::format("sharded block {}", number)) {
  std::vector<std::string> facts;
  std::vector<at::Tensor> wholes;
  for (const auto& [names, tensor, is_parameter] : tensors_of(block)) {
    if (!is_parameter) continue;
    const auto name = fmt::format("parameter '{}' of {} ({})", names[0], name_, block.name());
    require_shardable(tensor, name);
    facts.push_back(fmt::format("parameter '{}' ({} {})", names[0], toString(tensor.scalar_type()),
                                tensor.sizes().vec()));
    wholes.push_back(tensor.variable_data());
    weights_.push_back({tensor, c10::make_intrusive<Mark>(Mark::Kind::kAbsentWeight, name)});
  }
  require_same_as_main(group, facts, name_, "Build the same blocks on every rank, in one order.");
  broadcast_from_main(group, wholes);

  for (std::size_t index = 0; index < weights_.size(); ++index) {
    const at::Tensor& weight = weights_[index].tensor;
    shards_.push_back(own_piece(group, weight).clone().requires_grad_(weight.requires_grad()));
    divide(shards_.back(), group, /*is_shard=*/true, weight.sizes(), weights_[index].mark->name);
    weight.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
    follow_shard(index);
  }
  close();
}

const at::Tensor& BlockWeights::shard_for(const at::Tensor& weight) const {
  const auto found = std::ranges::find_if(
      weights_, [&](const Weight& listed) { return listed.tensor.is_same(weight); });
  return shards_.at(static_cast<std::size_t>(found - weights_.begin()));
}

// Module::to() changes a shard's device or dtype behind our back.
void BlockWeights::follow_shard(std::size_t index) {
  Weight& weight = weights_[index];
  const at::Tensor& shard = shards_[index];
  if (weight.present.defined() && weight.present.device() == shard.device() &&
      weight.present.dtype() == shard.dtype()) {
    return;
  }
  const c10::InferenceMode for_graphs_too(false);
  weight.present = at::empty({0}, shard.options());
  weight.present.unsafeGetTensorImpl()->set_sizes_contiguous(weight.tensor.sizes());
  weight.absent = with_mark(weight.present, weight.mark);
  ++weight.moves;
}

// So that a graph throws, as any does, if a weight that it saved has been stepped since.
std::int64_t BlockWeights::version(std::size_t index) const {
  return shards_[index]._version() + weights_[index].moves;
}

std::int64_t BlockWeights::stamp() {
  std::int64_t sum = 0;
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    follow_shard(index);
    // torch::optim::SGD counts up no version, but it cannot step without using the gradient.
    sum += version(index) + division_of(shards_[index])->gradient_mark->uses;
  }
  return sum;
}

Gathering BlockWeights::start_gathering() {
  std::vector<at::Tensor> pieces;
  std::vector<std::int64_t> sizes;
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    pieces.push_back(shards_[index].variable_data());
    sizes.push_back(weights_[index].tensor.numel());
  }
  return start_all_gather(group_, name_ + "'s all_gather", pieces, sizes);
}

void BlockWeights::open(const Gathering& gathering, const NodePtr& gradients_go_to) {
  std::vector<at::Tensor> wholes;
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    follow_shard(index);
    const at::Tensor& present = wholes.emplace_back(weights_[index].present);
    const at::Tensor memory = at::empty({present.numel()}, present.options());
    present.storage().set_data_ptr_noswap(memory.storage().set_data_ptr({}));
    present.storage().set_nbytes(present.nbytes());
  }
  gathering(wholes);
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    const at::Tensor& weight = weights_[index].tensor;
    weight.unsafeGetTensorImpl()->shallow_copy_from(wholes[index].getIntrusivePtr());
    set_version(weight, version(index));
    if (gradients_go_to && gradients_go_to->next_edge(index).is_valid()) {
      torch::autograd::impl::set_gradient_edge(
          weight, {gradients_go_to, static_cast<std::uint32_t>(index)});
    }
  }
}

void BlockWeights::require_unchanged() const {
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    if (weights_[index].tensor._version() == version(index)) continue;
    throw Error(
        "{} was changed by the block's forward, as by an Embedding's max_norm, and only a copy is "
        "there to change. Leave that layer out of Sharded.",
        weights_[index].mark->name);
  }
}

bool BlockWeights::shares_memory_with(const at::Tensor& tensor) const {
  return tensor.has_storage() && std::ranges::any_of(weights_, [&](const Weight& weight) {
           return weight.present.is_alias_of(tensor);
         });
}

void BlockWeights::close() {
  for (const Weight& weight : weights_) {
    weight.tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
    weight.tensor.unsafeGetTensorImpl()->shallow_copy_from(weight.absent.getIntrusivePtr());
    set_version(weight.tensor, kVersionWhileAbsent);
    weight.absent.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, weight.absent.device()));
    weight.absent.storage().set_nbytes(0);
  }
}

}  // namespace ddplaunch
