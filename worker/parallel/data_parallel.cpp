#include "worker/parallel/data_parallel.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "worker/comm/collectives.h"
#include "worker/graph/graph.h"
#include "worker/parallel/unreduced.h"

namespace ddplaunch {
namespace {

// Each replica's own ballot follows these.
enum CommonField : std::uint8_t { kRandomDigest, kCallWeight, kCallsDigest, kTurnsDigest };

}  // namespace

void DataParallel::require_not_replicated(const Model& model) const {
  for (const NamedTensor& named : model.parameters) {
    const auto found = owners_.find(named.tensor.unsafeGetTensorImpl());
    if (found == owners_.end()) continue;
    throw Error(
        "parameter '{}' of {} is replicated already, as {}. Replicate each module once, after "
        "sharding its blocks, and modules that share weights together, under one parent.",
        named.name, model.name,
        replicas_[found->second.replica].parameters()[found->second.parameter].full_name());
  }
}

Replica& DataParallel::replicate(Model model, const ReplicaOptions& options) {
  if (options.bucket_bytes == 0) throw Error("bucket_bytes is 0. Leave it out, for 25 MiB.");
  require_not_replicated(model);
  Replica& replica = replicas_.emplace_back(std::move(model), options, group_, queue_);
  for (std::size_t index = 0; index < replica.parameters().size(); ++index) {
    owners_[replica.parameters()[index].tensor().unsafeGetTensorImpl()] = {
        .replica = replicas_.size() - 1, .parameter = index};
  }
  return replica;
}

void DataParallel::backward(const at::Tensor& loss, const BackwardOptions& options,
                            double loss_scale) {
  if (options.weight < 0) {
    throw Error("ctx.backward's weight is {}, but it counts samples. Give 0 or more.",
                options.weight);
  }
  if (!loss.defined() || loss.numel() != 1) {
    throw Error("ctx.backward's loss has {} values. Reduce it to one, with mean().", loss.numel());
  }
  if (std::exchange(interrupted_, true)) {
    throw Error(
        "an earlier ctx.backward threw, which left the ranks out of step. Let that exception end "
        "the trainer.");
  }
  Graph graph = graph_of(loss);
  BackwardPass pass{
      .loss = loss, .options = options, .loss_scale = loss_scale, .turns = Turns(graph.turns)};
  survey(std::move(graph.leaves), pass);
  if (options.sync) {
    reduce(pass);
  } else {
    accumulate(pass);
  }
  interrupted_ = false;
}

void DataParallel::survey(std::vector<at::Tensor> leaves, BackwardPass& pass) {
  const BackwardOptions& options = pass.options;
  for (Replica& replica : replicas_) {
    const auto is_this = [&](const Replica& listed) { return &listed == &replica; };
    pass.roles.push_back({
        .replica = &replica,
        .allowed = options.only.empty() || std::ranges::any_of(options.only, is_this),
        .reach = Replica::Reach(replica.parameters().size()),
    });
  }
  for (at::Tensor& leaf : leaves) {
    const auto found = owners_.find(leaf.unsafeGetTensorImpl());
    if (found == owners_.end()) {
      if (!options.only.empty()) continue;
      if (const Division* shard = shard_division_of(leaf)) {
        throw Error("{} is in no replica. Pass the model that holds its block to ctx.replicate.",
                    shard->name());
      }
      pass.other_leaves.push_back(std::move(leaf));
    } else if (Role& role = pass.roles[found->second.replica]; role.allowed) {
      role.reach[found->second.parameter] = true;
      role.reached = true;
      pass.replicated_leaves.push_back(std::move(leaf));
    }
  }
}

void DataParallel::accumulate(BackwardPass& pass) {
  const std::vector<std::int64_t> tally =
      pass.has_turns() ? vote(pass) : std::vector<std::int64_t>();
  if (pass.call_weight == 0) return;
  for (Role& role : pass.roles) {
    bool takes_part = role.is_concerned();
    if (pass.has_turns() && role.allowed) {
      const auto votes = std::span(tally).subspan(role.ballot_offset);
      role.replica->reach_shards_alike(votes, role.reach);
      takes_part = takes_part || Replica::is_elected(votes);
    }
    if (!takes_part) continue;
    role.replica->inspect();
    role.factor =
        role.replica->begin_accumulation(role.reach, pass.options.weight, pass.call_weight);
  }
  pass.run({});
  block_traffic_.settle();
  for (const Role& role : pass.roles) {
    if (role.factor) role.replica->end_accumulation(role.reach);
  }
}

// One small host collective settles which replicas are reduced and what the weights add up to, so
// ranks whose graphs differ still make the same calls.
std::vector<std::int64_t> DataParallel::vote(BackwardPass& pass) {
  const std::int64_t digest = random_.digest_if_drawn();
  const std::int64_t calls = group_.lockstep().digest();
  std::vector<std::int64_t> ballot{digest, pass.options.weight, calls, pass.turns.digest()};
  for (Role& role : pass.roles) {
    Replica& replica = *role.replica;
    const bool has_no_graph = !pass.loss.requires_grad();
    if (role.is_concerned() || (role.allowed && replica.holds_shares())) replica.inspect();
    const bool settles_shares =
        role.allowed && replica.holds_shares() && (replica.finds_unused() || has_no_graph);
    role.ballot_offset = ballot.size();
    ballot.resize(ballot.size() + replica.ballot_size());
    replica.fill_ballot(std::span(ballot).subspan(role.ballot_offset), role.reach,
                        pass.options.weight, role.reached || settles_shares);
  }
  UnreducedGradients::instance().require_unchanged();
  const auto rider_start = std::ssize(ballot);
  if (rider_.cast) std::ranges::copy(rider_.cast(), std::back_inserter(ballot));
  all_reduce(group_, ballot, Op::kSum, "ctx.backward's vote");
  if (rider_.cast) {
    std::copy(ballot.begin() + rider_start, ballot.end(), rider_.tally.emplace().begin());
  }
  if (ballot[kCallsDigest] != calls * group_.size()) {
    throw Error(
        "the ranks are out of step: since the last backward, those of two nodes have made "
        "different collective calls. Every rank must make the same ones, with tensors of one size "
        "and dtype. On one node, ddplaunch names the calls.");
  }
  if (ballot[kCallWeight] > 0 && ballot[kTurnsDigest] != pass.turns.digest() * group_.size()) {
    throw Error(
        "the ranks' losses come through different calls of Sharded or SyncBatchNorm modules, whose "
        "backward needs every rank. Compute the loss through the same ones on all ranks, also "
        "where the weight is 0.");
  }
  if (pass.has_turns()) pass.call_weight = ballot[kCallWeight];
  random_.warn_if_twins(digest, ballot[kRandomDigest]);
  return ballot;
}

void DataParallel::reduce(BackwardPass& pass) {
  const std::vector<std::int64_t> tally = vote(pass);
  const auto tally_of = [&](const Role& role) {
    return std::span(tally).subspan(role.ballot_offset);
  };

  std::vector<BucketQueue::Source> sources;
  // Buckets wait for the turns, since ranks would not agree on which of the two is ready first.
  if (pass.has_turns() && pass.call_weight > 0) {
    sources.push_back(&pass.turns);
    pass.turns.after_last = [&] { queue_.submit(&pass.turns, [] {}, /*is_last=*/true); };
  }
  std::vector<at::Tensor> given_zeros;
  // A module that was replicated later mostly lies nearer the loss, so its buckets fill first.
  for (Role& role : pass.roles | std::views::reverse) {
    Replica& replica = *role.replica;
    if (!Replica::is_elected(tally_of(role))) {
      if (role.allowed) replica.sit_out();
      continue;
    }
    if (!role.allowed) {
      throw Error(
          "ctx.backward's .only leaves out a replica that another rank reduces. Give every "
          "rank the same list.");
    }
    if (!role.is_concerned()) replica.inspect();
    role.factor = replica.begin_reduction(tally_of(role), role.reach, pass.loss,
                                          pass.options.weight, pass.call_weight);
    if (replica.bucket_source() != nullptr) sources.push_back(replica.bucket_source());
    if (pass.options.weight == 0) role.reach.assign(role.reach.size(), false);
    replica.reach_shards_alike(tally_of(role), role.reach);
    std::ranges::move(replica.unreached_by(role.reach), std::back_inserter(given_zeros));
  }
  if (tally[kCallWeight] > 0 && std::ranges::none_of(pass.roles, &Role::takes_part)) {
    throw Error(
        "the loss depends on no replicated parameter, so there is nothing to reduce. Pass the "
        "model to ctx.replicate, and compute the loss with gradients enabled.");
  }

  queue_.expect(sources);
  pass.run(std::move(given_zeros));
  block_traffic_.settle();
  queue_.require_all_started();
  for (const Role& role : pass.roles) {
    if (role.factor) role.replica->end_reduction(tally_of(role));
  }
}

}  // namespace ddplaunch
