#include <ATen/autocast_mode.h>
#include <ddplaunch/context.h>

#include <cmath>

#include "common/log.h"
#include "common/random.h"
#include "worker/autograd/collectives.h"
#include "worker/autograd/recomputation.h"
#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/data/indexed_source.h"
#include "worker/data/loader.h"
#include "worker/data/stream_source.h"
#include "worker/device/device.h"
#include "worker/optim/step.h"
#include "worker/parallel/clip.h"
#include "worker/parallel/data_parallel.h"
#include "worker/runtime/runtime.h"

namespace ddplaunch {
namespace {

void refuse_call_in_captured_step(const char* name) {
  if (Recording::current() == nullptr) return;
  throw cannot_capture(fmt::format("ctx.{} works on the host", name),
                       "Call it outside the function.");
}

// With `on_device`, a graph may capture the collective.
const ProcessGroup& group_for(const detail::Runtime& runtime, const char* collective,
                              bool on_device = false) {
  if (!on_device) refuse_call_in_captured_step(collective);
  if (Recomputation::current() == nullptr) return runtime.group;
  throw Error(
      "ctx.{} is called in a function of ddplaunch::recompute, which only some ranks may run "
      "again. Call it outside, or use all_reduce_with_grad or all_gather_with_grad.",
      collective);
}

void warn_of_cut_graph(detail::Runtime& runtime, const char* collective, const char* replacement) {
  if (!at::GradMode::is_enabled() || runtime.group.rank() != 0) return;
  if (std::exchange(runtime.has_warned_of_cut_graph, true)) return;
  log_warning(fmt::format(
      "ctx.{} got a tensor that requires a gradient, but autograd does not record the call. If the "
      "loss depends on the result, use ctx.{}_with_grad. Otherwise pass tensor.detach().",
      collective, replacement));
}

void log_value(Metrics& metrics, std::string_view name, double value,
               const detail::LossWeight* weight) {
  if (weight != nullptr && weight->tensor() != nullptr) {
    metrics.log(name, at::scalar_tensor(value, at::kDouble), *weight->tensor());
  } else {
    metrics.log(name, value, weight != nullptr ? std::optional<double>(*weight) : std::nullopt);
  }
}

void log_value(Metrics& metrics, std::string_view name, const at::Tensor& value,
               const detail::LossWeight* weight) {
  if (weight != nullptr && weight->tensor() != nullptr) {
    metrics.log(name, value, *weight->tensor());
  } else {
    metrics.log(name, value, weight != nullptr ? std::optional<double>(*weight) : std::nullopt);
  }
}

// In a captured step, each replay logs the same tensor again.
template <class Value>
void log_each_step(Metrics& metrics, std::string_view name, Value value,
                   const detail::LossWeight* weight) {
  Recording* recording = Recording::current();
  if (recording == nullptr) return log_value(metrics, name, value, weight);
  const Recording::Untraced our_own_work;
  std::string call =
      fmt::format("ctx.log of '{}' with the weight {}", name, weight != nullptr ? +*weight : 1);
  if constexpr (std::same_as<Value, double>) {
    call += fmt::format(" and the value {}", value);
  } else if (value.defined()) {
    value = value.detach();
  }
  recording->trace().add(std::move(call));
  Recording::after_each_step(
      [&metrics, own_name = std::string(name), value,
       own_weight = weight != nullptr ? std::optional(*weight) : std::nullopt] {
        log_value(metrics, own_name, value, own_weight ? &*own_weight : nullptr);
      });
}

std::uint64_t seed_for(const detail::Runtime& all, const LoaderOptions& options) {
  return options.seed.value_or(all.random.last_seed());
}

std::unique_ptr<LoaderPipeline> new_pipeline(detail::Runtime& all, const LoaderOptions& options,
                                             std::unique_ptr<BatchSource> source) {
  refuse_call_in_captured_step("loader");
  const std::uint64_t seed_of_loader =
      derive_seed(static_cast<std::uint64_t>(all.controller.steps()), all.loaders_in_this_step++);
  return std::make_unique<LoaderPipeline>(all.world, all.uploads, all.timer, all.throughput,
                                          all.slices, std::move(source), options.workers,
                                          seed_of_loader);
}

}  // namespace

// The trainer may call us from a thread of its own.
detail::Runtime& Context::runtime() const {
  adopt_thread(runtime_->group.device());
  return *runtime_;
}

detail::Runtime& detail::runtime_of(const Context& ctx) { return ctx.runtime(); }

int Context::rank() const { return runtime().group.rank(); }
int Context::world_size() const { return runtime().group.size(); }
int Context::local_rank() const { return runtime().world.info().local_rank; }
torch::Device Context::device() const { return runtime().group.device(); }

const std::vector<std::string>& Context::args() const { return runtime().args; }
int Context::argc() const { return static_cast<int>(runtime().args.size()) + 1; }
char** Context::argv() const { return runtime().argv; }

void Context::seed(std::uint64_t seed) { runtime().random.seed(seed); }
at::Generator Context::shared_generator() const { return runtime().random.shared_generator(); }

void Context::all_reduce(const torch::Tensor& tensor, Op op) {
  const ProcessGroup& group = group_for(runtime(), "all_reduce", /*on_device=*/true);
  if (tensor.defined() && !tensor.is_leaf()) {
    warn_of_cut_graph(runtime(), "all_reduce", "all_reduce");
  }
  ddplaunch::all_reduce(group, tensor, op);
  if (tensor.requires_grad()) at::autocast::clear_cache();
}

void Context::broadcast(const torch::Tensor& tensor, int root) {
  const ProcessGroup& group = group_for(runtime(), "broadcast", /*on_device=*/true);
  if (tensor.defined() && !tensor.is_leaf()) {
    warn_of_cut_graph(runtime(), "broadcast", "all_gather");
  }
  ddplaunch::broadcast(group, tensor, root);
  if (tensor.requires_grad()) at::autocast::clear_cache();
}

std::vector<torch::Tensor> Context::all_gather(const torch::Tensor& tensor) {
  const ProcessGroup& group = group_for(runtime(), "all_gather");
  if (tensor.defined() && tensor.requires_grad()) {
    warn_of_cut_graph(runtime(), "all_gather", "all_gather");
  }
  return ddplaunch::all_gather(group, tensor);
}

std::vector<torch::Tensor> Context::all_gather_with_grad(const torch::Tensor& tensor) {
  refuse_call_in_captured_step("all_gather_with_grad");  // The ranks compare their shapes.
  return ddplaunch::all_gather_with_grad(runtime().group, tensor);
}

torch::Tensor Context::all_reduce_with_grad(const torch::Tensor& tensor, Op op) {
  return ddplaunch::all_reduce_with_grad(runtime().group, tensor, op);
}

void Context::barrier() { ddplaunch::barrier(group_for(runtime(), "barrier")); }

std::int64_t Context::sum_integers(std::int64_t value) {
  std::vector<std::int64_t> total{value};
  ddplaunch::all_reduce(group_for(runtime(), "sum"), total, Op::kSum, "ctx.sum or ctx.any");
  return total[0];
}

double Context::sum(double value) {
  std::vector<double> total{value};
  ddplaunch::all_reduce(group_for(runtime(), "sum"), total, Op::kSum, "ctx.sum or ctx.any");
  return total[0];
}

double Context::mean(double value, double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error("ctx.mean's weight is {}. Give a count, or another number from 0 up.", weight);
  }
  std::vector<double> totals{weight == 0 ? 0 : value * weight, weight};
  ddplaunch::all_reduce(group_for(runtime(), "mean"), totals, Op::kSum, "ctx.mean");
  return totals[0] / totals[1];
}

bool Context::any(bool flag) { return sum_integers(flag ? 1 : 0) > 0; }

Replica& Context::replicate(torch::nn::Module& module, const ReplicaOptions& options) {
  return runtime().parallel.replicate(describe(module), options);
}

Replica& Context::replicate(const std::shared_ptr<torch::nn::Module>& module,
                            const ReplicaOptions& options) {
  if (!module) throw Error("ctx.replicate got a null module. Construct it first.");
  Model model = describe(*module);
  model.owner = module;
  return runtime().parallel.replicate(std::move(model), options);
}

Replica& Context::replicate(torch::jit::Module& module, const ReplicaOptions& options) {
  return runtime().parallel.replicate(describe(module), options);
}

void Context::backward(const torch::Tensor& loss, const BackwardOptions& options) {
  runtime().parallel.backward(loss, options);
}

Autocast Context::autocast(at::ScalarType dtype) const { return {device().type(), dtype}; }

LossScaler Context::loss_scaler(const LossScalerOptions& options) {
  return {runtime().parallel, options};
}

double Context::clip_grad_norm(const std::vector<torch::Tensor>& parameters, double max) {
  refuse_in_captured_step("ctx.clip_grad_norm waits for the device", "Use ctx.clip_and_step.");
  return ddplaunch::clip_grad_norm(runtime().group, runtime().registry, parameters, max);
}

torch::Tensor Context::clip_grad_norm_on_device(const std::vector<torch::Tensor>& parameters,
                                                double max) {
  const Recording::Untraced our_own_work;
  return ddplaunch::clip_grad_norm_on_device(runtime().group, runtime().registry, parameters, max);
}

torch::Tensor Context::clip_and_step(torch::optim::Optimizer& optimizer, double max) {
  const Recording::Untraced our_own_work;
  at::Tensor norm = gradient_norm_on_device(runtime().group, runtime().registry,
                                            parameters_of(optimizer), "clip_and_step");
  step_scaled(optimizer, {.divisor = clipping_divisor(norm, max)});
  return norm;
}

std::shared_ptr<detail::StepGraph> Context::new_step_graph() {
  detail::Runtime& all = runtime();
  std::erase_if(all.step_graphs, [](const auto& graph) { return graph.expired(); });
  auto graph = std::make_shared<detail::StepGraph>(all.parallel, all.slices);
  all.step_graphs.push_back(graph);
  return graph;
}

Loader<torch::data::Example<>> Context::loader(const torch::Tensor& data,
                                               const torch::Tensor& targets,
                                               const LoaderOptions& options,
                                               const SamplingOptions& sampling) {
  return Loader<torch::data::Example<>>(
      open_loader(tensor_dataset(data, targets), options, sampling));
}

std::unique_ptr<detail::BatchStream> Context::open_loader(const detail::IndexedDataset& dataset,
                                                          const LoaderOptions& options,
                                                          const SamplingOptions& sampling) {
  detail::Runtime& all = runtime();
  return new_pipeline(all, options,
                      std::make_unique<IndexedSource>(all.group, dataset, options, sampling,
                                                      seed_for(all, options)));
}

std::unique_ptr<detail::BatchStream> Context::open_loader(detail::StreamDataset dataset,
                                                          const LoaderOptions& options,
                                                          const StreamOptions& streaming) {
  detail::Runtime& all = runtime();
  return new_pipeline(all, options,
                      std::make_unique<StreamSource>(all.world, std::move(dataset), options,
                                                     streaming, seed_for(all, options)));
}

void Context::scatter_parts(std::int64_t dim, const std::function<void(detail::Placer&)>& visit) {
  refuse_call_in_captured_step("scatter");
  runtime().timer.end_set_up();
  const PhaseTimer::Scope scope(runtime().timer, PhaseTimer::kData);
  runtime().slices.latest = ddplaunch::scatter(rank(), world_size(), runtime().uploads, dim, visit);
}

Checkpoints Context::checkpoints(const std::filesystem::path& directory,
                                 const CheckpointOptions& options) {
  detail::Runtime& all = runtime();
  const auto make = [&] {
    return std::make_shared<detail::Checkpointer>(all.world, all.status, all.registry, all.random,
                                                  all.parallel.finite_check(), all.snapshots,
                                                  directory, options);
  };
  return {all.controller, all.controller.open(options.read_only, make)};
}

void Context::log(std::string_view name, double value) {
  log_each_step(runtime().metrics, name, value, nullptr);
}

void Context::log(std::string_view name, const torch::Tensor& value) {
  log_each_step(runtime().metrics, name, value, nullptr);
}

void Context::log(std::string_view name, double value, const detail::LossWeight& weight) {
  log_each_step(runtime().metrics, name, value, &weight);
}

void Context::log(std::string_view name, const torch::Tensor& value,
                  const detail::LossWeight& weight) {
  log_each_step(runtime().metrics, name, value, &weight);
}

void Context::step() {
  refuse_call_in_captured_step("step");
  detail::Runtime& all = runtime();
  all.registry.unreduced.check_unchanged();
  at::autocast::clear_cache();  // A scope may span steps, and a stock optimizer leaves old casts.
  all.world.heartbeat();
  // By now the model, the optimizer and a batch are all in place, and the exit may be days away.
  if (!std::exchange(all.has_stepped, true)) {
    all.audit.run(all.group.devices(), "after the first step");
  }
  const std::int64_t step = all.controller.count_step();
  all.status.publish_progress(all.throughput.on_step(step, std::chrono::steady_clock::now()));
  all.timer.end_set_up();
  all.slices.latest.reset();
  all.loaders_in_this_step = 0;
  all.parallel.on_step(step);
  all.health.on_step(step);
  all.metrics.on_step(step);
  all.profile.on_step(step);
  all.controller.save_or_stop();
}

void Context::expect_steps(std::int64_t total) {
  if (total < 1) throw Error("ctx.expect_steps got {}. Give it a number from 1 up.", total);
  runtime().throughput.set_total_steps(total);
}

std::int64_t Context::steps() const {
  refuse_call_in_captured_step("steps");
  return runtime().controller.steps();
}
void Context::heartbeat() { runtime().world.heartbeat(); }

}  // namespace ddplaunch
