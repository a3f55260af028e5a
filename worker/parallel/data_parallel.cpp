#include "worker/parallel/data_parallel.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "worker/comm/collectives.h"
#include "worker/parallel/graph.h"
#include "worker/parallel/unreduced.h"

namespace ddplaunch {
namespace {

// Each replica's own ballot follows these.
enum CommonField : std::uint8_t { kRandomDigest, kCallWeight, kCallsDigest };

}  // namespace

// One replica's part in a backward.
struct DataParallel::Role {
  Replica* replica;
  bool allowed;  // By options.only.
  Replica::Reach reach;
  bool reached = false;
  std::size_t ballot_offset = 0;
  std::optional<double> factor{};  // For the loss's gradients. Set if the replica takes part.

  bool takes_part() const { return factor.has_value(); }
  // A find_unused replica that one call skips has still seen that call's samples.
  bool is_concerned() const { return allowed && (reached || replica->finds_unused()); }
};

struct DataParallel::Pass {
  const at::Tensor& loss;
  const BackwardOptions& options;
  std::vector<Role> roles{};
  std::vector<at::Tensor> replicated_leaves{};
  std::vector<at::Tensor> other_leaves{};

  void accumulate();
  void run_autograd(std::vector<at::Tensor> given_zeros);
};

Replica& DataParallel::replicate(Model model, const ReplicaOptions& options) {
  if (options.bucket_bytes == 0) throw Error("bucket_bytes is 0. Leave it out, for 25 MiB.");
  for (const NamedTensor& named : model.parameters) {
    const auto found = owners_.find(named.tensor.unsafeGetTensorImpl());
    if (found == owners_.end()) continue;
    throw Error(
        "parameter '{}' of {} is replicated already, as {}. Replicate each module once, and "
        "modules that share weights together, under one parent.",
        named.name, model.name,
        replicas_[found->second.replica].parameters()[found->second.parameter].full_name());
  }
  Replica& replica = replicas_.emplace_back(std::move(model), options, group_, queue_);
  for (std::size_t index = 0; index < replica.parameters().size(); ++index) {
    owners_[replica.parameters()[index].tensor().unsafeGetTensorImpl()] = {
        .replica = replicas_.size() - 1, .parameter = index};
  }
  return replica;
}

void DataParallel::backward(const at::Tensor& loss, const BackwardOptions& options) {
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
  Pass pass = survey(loss, options);
  if (options.sync) {
    reduce(pass);
  } else {
    pass.accumulate();
  }
  interrupted_ = false;
}

DataParallel::Pass DataParallel::survey(const at::Tensor& loss, const BackwardOptions& options) {
  Pass pass{.loss = loss, .options = options};
  for (Replica& replica : replicas_) {
    const auto is_this = [&](const Replica& listed) { return &listed == &replica; };
    pass.roles.push_back({
        .replica = &replica,
        .allowed = options.only.empty() || std::ranges::any_of(options.only, is_this),
        .reach = Replica::Reach(replica.parameters().size()),
    });
  }
  for (at::Tensor& leaf : leaves_of(loss)) {
    const auto found = owners_.find(leaf.unsafeGetTensorImpl());
    if (found == owners_.end()) {
      if (options.only.empty()) pass.other_leaves.push_back(std::move(leaf));
    } else if (Role& role = pass.roles[found->second.replica]; role.allowed) {
      role.reach[found->second.parameter] = true;
      role.reached = true;
      pass.replicated_leaves.push_back(std::move(leaf));
    }
  }
  return pass;
}

void DataParallel::Pass::accumulate() {
  if (options.weight == 0) return;
  for (Role& role : roles) {
    if (!role.is_concerned()) continue;
    role.replica->inspect();
    role.factor = role.replica->begin_accumulation(role.reach, options.weight);
  }
  run_autograd({});
  for (const Role& role : roles) {
    if (role.factor) role.replica->end_accumulation(role.reach);
  }
}

// One small host collective settles which replicas are reduced and what the weights add up to, so
// ranks whose graphs differ still make the same calls.
std::vector<std::int64_t> DataParallel::vote(Pass& pass) {
  const std::int64_t digest = random_.digest_if_drawn();
  const std::int64_t calls = group_.lockstep().digest();
  std::vector<std::int64_t> ballot{digest, pass.options.weight, calls};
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
  random_.warn_if_twins(digest, ballot[kRandomDigest]);
  return ballot;
}

void DataParallel::reduce(Pass& pass) {
  const std::vector<std::int64_t> tally = vote(pass);
  const auto tally_of = [&](const Role& role) {
    return std::span(tally).subspan(role.ballot_offset);
  };

  std::vector<BucketQueue::Source> sources;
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
    role.factor =
        replica.begin_reduction(tally_of(role), role.reach, pass.loss, pass.options.weight);
    if (replica.bucket_source() != nullptr) sources.push_back(replica.bucket_source());
    if (pass.options.weight == 0) role.reach.assign(role.reach.size(), false);
    std::ranges::move(replica.unreached_by(role.reach), std::back_inserter(given_zeros));
  }
  if (tally[kCallWeight] > 0 && std::ranges::none_of(pass.roles, &Role::takes_part)) {
    throw Error(
        "the loss depends on no replicated parameter, so there is nothing to reduce. Pass the "
        "model to ctx.replicate, and compute the loss with gradients enabled.");
  }

  queue_.expect(sources);
  pass.run_autograd(std::move(given_zeros));
  queue_.await_all();
  for (const Role& role : pass.roles) {
    if (role.factor) role.replica->end_reduction(tally_of(role));
  }
}

void DataParallel::Pass::run_autograd(std::vector<at::Tensor> given_zeros) {
  std::vector<at::Tensor> roots = std::move(given_zeros);
  std::vector<at::Tensor> seeds;
  seeds.reserve(roots.size() + 1);
  for (const at::Tensor& root : roots) {
    seeds.push_back(at::zeros({}, root.options()).expand_as(root));
  }
  std::vector<at::Tensor> targets;  // Empty means every leaf.
  if (!options.only.empty()) {
    targets = roots;
    targets.insert(targets.end(), replicated_leaves.begin(), replicated_leaves.end());
  }

  // The factor goes in as the loss's own gradient, which costs no pass over the parameters'. Only
  // replicas that have accumulated different weights need theirs scaled as they arrive.
  const auto first = std::ranges::find_if(roles, &Role::takes_part);
  const double seed = first == roles.end() || options.weight == 0 ? 1 : first->factor.value_or(1);
  // With weight 0 the loss's graph is not run at all, since 0 times NaN is NaN.
  if (options.weight > 0 && !(replicated_leaves.empty() && other_leaves.empty())) {
    roots.push_back(loss);
    seeds.push_back(at::full(loss.sizes(), seed, loss.options()));
    for (const at::Tensor& leaf : other_leaves) {
      UnreducedGradients::instance().note(
          leaf, fmt::format("a tensor of shape {} that is in no replica", leaf.sizes().vec()),
          LocalBecause::kNotReplicated);
    }
  }
  if (roots.empty()) return;

  for (const Role& role : roles) {
    if (role.factor) role.replica->expect_gradients(options.weight == 0 ? 1 : *role.factor / seed);
  }
  torch::autograd::backward(roots, seeds, options.retain_graph, /*create_graph=*/false, targets);
  for (const Role& role : roles) {
    if (role.factor) role.replica->expect_gradients(std::nullopt);
  }
}

}  // namespace ddplaunch
