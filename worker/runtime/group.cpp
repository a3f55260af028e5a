#include <ATen/autocast_mode.h>
#include <ddplaunch/group.h>

#include <cmath>

#include "common/log.h"
#include "worker/autograd/collectives.h"
#include "worker/autograd/recomputation.h"
#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/comm/exchanges.h"
#include "worker/runtime/runtime.h"

namespace ddplaunch {
namespace {

// Context's collectives are those of the world's Group.
const char* owner_of_call(const ProcessGroup& group) {
  return group.members().id == proto::kWorldGroup ? "ctx." : "a group's ";
}

}  // namespace

// With `on_device`, a graph may capture the collective.
const ProcessGroup& Group::for_call(const char* name, bool on_device) const {
  adopt_thread(group_->device());
  if (!on_device && Recording::current() != nullptr) {
    throw cannot_capture(fmt::format("{}{} works on the host", owner_of_call(*group_), name),
                         "Call it outside the function.");
  }
  if (Recomputation::current() == nullptr || std::string_view(name).ends_with("_with_grad")) {
    return *group_;
  }
  throw Error(
      "{}{} is called in a function of ddplaunch::recompute, which only some ranks may run "
      "again. Call it outside, or use all_reduce_with_grad or all_gather_with_grad.",
      owner_of_call(*group_), name);
}

void Group::warn_of_cut_graph(const char* name, const char* replacement) const {
  if (!at::GradMode::is_enabled() || group_->rank() != 0) return;
  if (std::exchange(runtime_->has_warned_of_cut_graph, true)) return;
  log_warning(fmt::format(
      "{0}{1} got a tensor that requires a gradient, but autograd does not record the call. If the "
      "loss depends on the result, use {0}{2}_with_grad. Otherwise pass tensor.detach().",
      owner_of_call(*group_), name, replacement));
}

int Group::rank() const { return group_->rank(); }
int Group::size() const { return group_->size(); }

void Group::all_reduce(const at::Tensor& tensor, Op op) const {
  const ProcessGroup& group = for_call("all_reduce", /*on_device=*/true);
  if (tensor.defined() && !tensor.is_leaf()) warn_of_cut_graph("all_reduce", "all_reduce");
  ddplaunch::all_reduce(group, tensor, op);
  if (tensor.requires_grad()) at::autocast::clear_cache();
}

void Group::broadcast(const at::Tensor& tensor, int root) const {
  const ProcessGroup& group = for_call("broadcast", /*on_device=*/true);
  if (tensor.defined() && !tensor.is_leaf()) warn_of_cut_graph("broadcast", "all_gather");
  ddplaunch::broadcast(group, tensor, root);
  if (tensor.requires_grad()) at::autocast::clear_cache();
}

Tensors Group::all_gather(const at::Tensor& tensor) const {
  const ProcessGroup& group = for_call("all_gather");
  if (tensor.defined() && tensor.requires_grad()) warn_of_cut_graph("all_gather", "all_gather");
  return ddplaunch::all_gather(group, tensor);
}

// The ranks compare their shapes on the host.
Tensors Group::all_gather_with_grad(const at::Tensor& tensor) const {
  return ddplaunch::all_gather_with_grad(for_call("all_gather_with_grad"), tensor);
}

at::Tensor Group::all_reduce_with_grad(const at::Tensor& tensor, Op op) const {
  return ddplaunch::all_reduce_with_grad(for_call("all_reduce_with_grad", /*on_device=*/true),
                                         tensor, op);
}

void Group::barrier() const { ddplaunch::barrier(for_call("barrier")); }

std::int64_t Group::sum_integers(std::int64_t value) const {
  std::vector<std::int64_t> total{value};
  ddplaunch::all_reduce(for_call("sum"), total, Op::kSum, "ctx.sum or ctx.any");
  return total[0];
}

double Group::sum(double value) const {
  std::vector<double> total{value};
  ddplaunch::all_reduce(for_call("sum"), total, Op::kSum, "ctx.sum or ctx.any");
  return total[0];
}

double Group::mean(double value, double weight) const {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error("{}mean's weight is {}. Give a count, or another number from 0 up.",
                owner_of_call(*group_), weight);
  }
  std::vector<double> totals{weight == 0 ? 0 : value * weight, weight};
  ddplaunch::all_reduce(for_call("mean"), totals, Op::kSum, "ctx.mean");
  return totals[0] / totals[1];
}

bool Group::any(bool flag) const { return sum_integers(flag ? 1 : 0) > 0; }

at::Tensor Group::reduce_scatter(const at::Tensor& tensor, Op op) const {
  const ProcessGroup& group = for_call("reduce_scatter", /*on_device=*/true);
  if (tensor.defined() && !tensor.is_leaf()) warn_of_cut_graph("reduce_scatter", "all_reduce");
  return ddplaunch::reduce_scatter(group, tensor, op);
}

Tensors Group::all_to_all(const Tensors& tensors) const {
  const ProcessGroup& group = for_call("all_to_all");
  if (std::ranges::any_of(tensors, &at::Tensor::requires_grad)) {
    warn_of_cut_graph("all_to_all", "all_gather");
  }
  return ddplaunch::all_to_all(group, tensors);
}

void Group::send(const at::Tensor& tensor, int to) const {
  const ProcessGroup& group = for_call("send");
  if (tensor.defined() && !tensor.is_leaf()) warn_of_cut_graph("send", "all_gather");
  ddplaunch::send(group, tensor, to);
}

void Group::receive(const at::Tensor& tensor, int from) const {
  ddplaunch::receive(for_call("receive"), tensor, from);
  if (tensor.requires_grad()) at::autocast::clear_cache();
}

}  // namespace ddplaunch
