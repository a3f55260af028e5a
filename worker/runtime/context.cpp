#include <ATen/autocast_mode.h>
#include <ddplaunch/context.h>

#include "common/log.h"
#include "common/random.h"
#include "worker/capture/recording.h"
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

ForkedRng::ForkedRng(RandomStreams& random) : random_(&random), states_(random.fork()) {}
// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has found the same generators.
ForkedRng::~ForkedRng() { random_->end_fork(states_); }
ForkedRng Context::fork_rng() { return ForkedRng(runtime().random); }

Group Context::world() const { return {runtime(), runtime().group}; }

void Context::all_reduce(const torch::Tensor& tensor, Op op) { world().all_reduce(tensor, op); }
void Context::broadcast(const torch::Tensor& tensor, int root) { world().broadcast(tensor, root); }
Tensors Context::all_gather(const torch::Tensor& tensor) { return world().all_gather(tensor); }
Tensors Context::all_gather_with_grad(const torch::Tensor& tensor) {
  return world().all_gather_with_grad(tensor);
}
torch::Tensor Context::all_reduce_with_grad(const torch::Tensor& tensor, Op op) {
  return world().all_reduce_with_grad(tensor, op);
}
void Context::barrier() { world().barrier(); }
std::int64_t Context::sum_integers(std::int64_t value) { return world().sum(value); }
double Context::sum(double value) { return world().sum(value); }
double Context::mean(double value, double weight) { return world().mean(value, weight); }
bool Context::any(bool flag) { return world().any(flag); }

Group Context::split(int color, int key) {
  world().for_call("split");
  detail::Runtime& all = runtime();
  return {all, all.world.split(color, key, fmt::format("subgroup {}", ++all.splits))};
}

Mesh Context::init_mesh(const MeshOptions& options) {
  world().for_call("init_mesh");
  detail::Runtime& all = runtime();
  if (all.world.is_mesh_in_use()) {
    throw Error(kExitUsage,
                "ctx.init_mesh comes too late, as the ranks' places are in use already. Call it "
                "once, before any loader, Sharded block, parallel layer or ctx.replicate.");
  }
  const auto [replicate, shard, tensor] = all.world.init_mesh(options);
  all.random.follow_tensor_group();
  if (is_main()) {
    log_info(fmt::format("the mesh has replicate = {}, shard = {} and tensor = {}.", replicate,
                         shard, tensor));
  }
  const auto along = [&](int axes) { return Group(all, all.world.mesh().at(axes)); };
  return {along(DeviceMesh::kReplicate), along(DeviceMesh::kShard), along(DeviceMesh::kTensor),
          along(DeviceMesh::kData)};
}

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
                      std::make_unique<IndexedSource>(all.world.use_mesh(), dataset, options,
                                                      sampling, seed_for(all, options)));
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
  const ProcessGroup& data = runtime().world.use_mesh().data();
  runtime().slices.latest =
      ddplaunch::scatter(data.rank(), data.size(), runtime().uploads, dim, visit);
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
