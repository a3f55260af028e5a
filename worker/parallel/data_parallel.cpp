#include "worker/parallel/data_parallel.h"

#include <ATen/autocast_mode.h>

#include <algorithm>

#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {

void DataParallel::require_not_replicated(const Model& model) const {
  for (const NamedTensor& named : model.parameters) {
    const auto place = registry_.place_of(named.tensor);
    if (!place) continue;
    throw Error(
        "parameter '{}' of {} is replicated already, as {}. Replicate each module once, after "
        "sharding its blocks, and modules that share weights together, under one parent.",
        named.name(), model.name,
        replicas_[place->replica]->parameters()[place->parameter].full_name());
  }
}

Replica& DataParallel::replicate(Model model, const ReplicaOptions& options) {
  if (options.bucket_bytes == 0) throw Error("bucket_bytes is 0. Leave it out, for 25 MiB.");
  if (options.static_graph && options.find_unused) {
    throw Error(
        "static_graph says that every loss uses every trainable parameter, and find_unused says "
        "that it may not. Leave one out, and freeze what is never used.");
  }
  require_not_replicated(model);
  release_unused_replicas();  // First, so that the device does not hold both models.
  Replica& replica = all_replicas_.emplace_back(std::move(model), options, world_, registry_);
  at::autocast::clear_cache();  // It may hold casts of this rank's own first weights.
  replicas_.push_back(&replica);
  has_new_replica_ = true;
  register_replicas();
  if (options.non_finite == NonFinite::kSkip) skipper_.remember_buffers(replica);
  return replica;
}

void DataParallel::register_replicas() {
  for (std::size_t number = 0; number < replicas_.size(); ++number) {
    const Replica& replica = *replicas_[number];
    for (std::size_t index = 0; index < replica.parameters().size(); ++index) {
      registry_.add_replicated(replica.parameters()[index].tensor(),
                               {number, index, replica.options().check_drift});
    }
  }
}

// Collective, as the handshake needs the same replicas on all ranks.
void DataParallel::release_unused_replicas() {
  if (replicas_.empty()) return;
  std::vector<std::int64_t> in_use;
  in_use.reserve(replicas_.size());
  for (Replica* replica : replicas_) {
    replica->drop_abandoned_module();
    in_use.push_back(replica->is_in_use() ? 1 : 0);
  }
  all_reduce(group(), in_use, Op::kMax, "the search for models that are no longer used");
  for (std::size_t number = in_use.size(); number-- > 0;) {
    if (in_use[number] != 0) continue;
    finite_check_.forget(*replicas_[number]);
    skipper_.forget(*replicas_[number]);
    replicas_[number]->release();
    replicas_.erase(replicas_.begin() + static_cast<std::ptrdiff_t>(number));
  }
  registry_.remove_destroyed_tensors();
  register_replicas();
}

void DataParallel::on_step(std::int64_t step) {
  // The last model's optimizer often lives until the next model has been replicated.
  if (std::exchange(has_new_replica_, false) && replicas_.size() > 1) release_unused_replicas();
  for (Replica* replica : replicas_) replica->has_seen_a_step = true;
  skipper_.on_step(step);
  finite_check_.on_step(step);
}

FsdpScheduler::Block DataParallel::shard(torch::nn::Module& block) {
  require_not_replicated(describe(block));
  return std::make_shared<FsdpBlock>(block, world_.use_mesh(), registry_,
                                     fsdp_.next_block_number());
}

std::vector<std::int64_t> DataParallel::agree(std::vector<std::int64_t> counts,
                                              const char* caller) {
  Handshake::Result result = handshake_.run(std::move(counts), {}, caller);
  if (result.has_found_non_finite) finite_check_.require_finite();
  return std::move(result.totals);
}

}  // namespace ddplaunch
