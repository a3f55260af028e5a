#include "worker/parallel/backward_pass.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "worker/parallel/unreduced.h"

namespace ddplaunch {
namespace {

at::Tensor zeros_for(at::IntArrayRef shape, const at::TensorOptions& options) {
  return at::zeros({}, options).expand(shape);
}

// Stands for the output of this turn's forward.
at::Tensor root_at(Turn& turn) {
  const auto& output = turn.input_metadata(0);
  at::Tensor root =
      zeros_for(C10_AS_INTARRAYREF_SLOW(output.shape_as_dim_vector()), output.options())
          .variable_data();
  torch::autograd::impl::set_gradient_edge(root, {turn.getptr(), 0});
  return root;
}

void add_coupling_roots(const Turns& turns, std::vector<at::Tensor>& roots) {
  for (Turn* turn : turns.all()) {
    if (turn->couples_ranks()) roots.push_back(root_at(*turn));
  }
}

// A scale beyond half's range is to overflow, and not to throw.
at::Tensor seed_for(const at::Tensor& loss, double factor) {
  if (loss.scalar_type() != at::kHalf) return at::full(loss.sizes(), factor, loss.options());
  return at::full(loss.sizes(), factor, loss.options().dtype(at::kFloat)).to(at::kHalf);
}

// Their gradients stay on this rank. Under a loss scale, each gets a hook that takes it out again.
void prepare_local_leaves(const std::vector<at::Tensor>& leaves, double loss_scale,
                          std::vector<unsigned>& hooks) {
  for (const at::Tensor& leaf : leaves) {
    UnreducedGradients::instance().note(
        leaf, fmt::format("a tensor of shape {} that is in no replica", leaf.sizes().vec()),
        LocalBecause::kNotReplicated);
    if (loss_scale == 1) continue;
    hooks.push_back(leaf.register_hook([loss_scale](const at::Tensor& gradient) {
      return gradient.defined() ? gradient / loss_scale : gradient;
    }));
  }
}

}  // namespace

void BackwardPass::run(std::vector<at::Tensor> unreached) {
  std::vector<at::Tensor> roots = std::move(unreached);
  std::vector<at::Tensor> targets;  // Empty means every leaf.
  if (!options.only.empty()) {
    targets = roots;
    targets.insert(targets.end(), replicated_leaves.begin(), replicated_leaves.end());
  }
  const bool has_leaves = !replicated_leaves.empty() || !other_leaves.empty();
  // With weight 0 the loss's graph is not run, since 0 times NaN is NaN. But what this rank has
  // added to a batch's statistics still bears on the other ranks' losses.
  if (options.weight == 0 && call_weight > 0 && has_leaves) add_coupling_roots(turns, roots);
  std::vector<at::Tensor> seeds;
  seeds.reserve(roots.size() + 1);
  for (const at::Tensor& root : roots) seeds.push_back(zeros_for(root.sizes(), root.options()));

  // The factor goes in as the loss's own gradient, which costs no pass over the parameters'. Only
  // replicas that have accumulated different weights need theirs scaled as they arrive. With turns
  // it cannot, as it may differ between ranks.
  const auto first = std::ranges::find_if(roles, &Role::takes_part);
  const double common =
      first == roles.end() || call_weight == 0 || has_turns() ? 1 : first->factor.value_or(1);
  if (options.weight > 0 && has_leaves) {
    const double own_part = static_cast<double>(options.weight) / static_cast<double>(call_weight);
    roots.push_back(loss);
    seeds.push_back(seed_for(loss, own_part * common * loss_scale));
  }

  for (const Role& role : roles) {
    if (!role.factor) continue;
    const double scale = call_weight == 0 ? 1 : *role.factor / common / loss_scale;
    role.replica->expect_gradients(scale);
    role.replica->expect_deliveries(role.reach, scale, turns);
  }
  std::vector<unsigned> unscalers;
  const auto tidy_up = c10::make_scope_exit([&] {
    for (std::size_t index = 0; index < unscalers.size(); ++index) {
      other_leaves[index].remove_hook(unscalers[index]);
    }
  });
  if (call_weight > 0) prepare_local_leaves(other_leaves, loss_scale, unscalers);

  // The trainer's autocast scope may reach this far, but backward follows forward's dtypes.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!roots.empty()) {
    torch::autograd::backward(roots, seeds, options.retain_graph, /*create_graph=*/false, targets);
  }
  const at::NoGradGuard no_grad;
  if (call_weight > 0) turns.sit_out_the_rest();
  for (const Role& role : roles) {
    if (role.factor) role.replica->expect_gradients(std::nullopt);
  }
}

}  // namespace ddplaunch
