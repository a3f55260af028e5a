#include <ATen/autocast_mode.h>
#include <ddplaunch/context.h>

#include <cmath>

#include "worker/comm/collectives.h"
#include "worker/data/scatter.h"
#include "worker/data/sliced_stream.h"
#include "worker/data/tensor_source.h"
#include "worker/device/device.h"
#include "worker/parallel/clip.h"
#include "worker/parallel/unreduced.h"
#include "worker/runtime/services.h"

namespace ddplaunch {

// The trainer may call us from a thread of its own.
detail::Services& Context::services() const {
  adopt_thread(services_->group.device());
  return *services_;
}

detail::Services& detail::services_of(const Context& ctx) { return ctx.services(); }

int Context::rank() const { return services().group.rank(); }
int Context::world_size() const { return services().group.size(); }
int Context::local_rank() const { return services().local_rank; }
torch::Device Context::device() const { return services().group.device(); }

const std::vector<std::string>& Context::args() const { return services().args; }
int Context::argc() const { return static_cast<int>(services().args.size()) + 1; }
char** Context::argv() const { return services().argv; }

void Context::seed(std::uint64_t seed) { services().random.seed(seed); }
at::Generator Context::shared_generator() const { return services().random.shared_generator(); }

void Context::all_reduce(const torch::Tensor& tensor, Op op) {
  ddplaunch::all_reduce(services().group, tensor, op);
}

void Context::broadcast(const torch::Tensor& tensor, int root) {
  ddplaunch::broadcast(services().group, tensor, root);
}

std::vector<torch::Tensor> Context::all_gather(const torch::Tensor& tensor) {
  return ddplaunch::all_gather(services().group, tensor);
}

void Context::barrier() { ddplaunch::barrier(services().group); }

std::int64_t Context::sum_integers(std::int64_t value) {
  std::vector<std::int64_t> total{value};
  ddplaunch::all_reduce(services().group, total, Op::kSum, "ctx.sum or ctx.any");
  return total[0];
}

double Context::sum(double value) {
  std::vector<double> total{value};
  ddplaunch::all_reduce(services().group, total, Op::kSum, "ctx.sum or ctx.any");
  return total[0];
}

double Context::mean(double value, double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error("ctx.mean's weight is {}. Give a count, or another number from 0 up.", weight);
  }
  std::vector<double> totals{weight == 0 ? 0 : value * weight, weight};
  ddplaunch::all_reduce(services().group, totals, Op::kSum, "ctx.mean");
  return totals[0] / totals[1];
}

bool Context::any(bool flag) { return sum_integers(flag ? 1 : 0) > 0; }

Replica& Context::replicate(torch::nn::Module& module, const ReplicaOptions& options) {
  return services().parallel.replicate(describe(module), options);
}

Replica& Context::replicate(const std::shared_ptr<torch::nn::Module>& module,
                            const ReplicaOptions& options) {
  if (!module) throw Error("ctx.replicate got a null module. Construct it first.");
  Model model = describe(*module);
  model.owner = module;
  return services().parallel.replicate(std::move(model), options);
}

Replica& Context::replicate(torch::jit::Module& module, const ReplicaOptions& options) {
  return services().parallel.replicate(describe(module), options);
}

void Context::backward(const torch::Tensor& loss, const BackwardOptions& options) {
  services().backward(loss, options);
}

Autocast Context::autocast(at::ScalarType dtype) const { return {device().type(), dtype}; }

LossScaler Context::loss_scaler(const LossScalerOptions& options) { return {services(), options}; }

double Context::clip_grad_norm(const std::vector<torch::Tensor>& parameters, double max) {
  return ddplaunch::clip_grad_norm(services().group, parameters, max);
}

Loader<torch::data::Example<>> Context::loader(const torch::Tensor& data,
                                               const torch::Tensor& targets,
                                               const LoaderOptions& options) {
  return Loader<torch::data::Example<>>(open_stream(tensor_source(data, targets), options));
}

std::unique_ptr<detail::BatchStream> Context::open_stream(const detail::BatchSource& source,
                                                          const LoaderOptions& options) {
  return open_sliced_stream(services().group, services().lane, services().meters, source, options,
                            services().random.last_seed());
}

void Context::scatter_parts(std::int64_t dim, const std::function<void(detail::Placer&)>& visit) {
  services().meters.time.end_set_up();
  const TimeSheet::Entry entry(services().meters.time, TimeSheet::kData);
  ddplaunch::scatter(services().group, services().lane, dim, visit);
}

Checkpoints Context::checkpoints(const std::filesystem::path& directory,
                                 const CheckpointOptions& options) {
  return {services(), services().boundary.open(directory, options)};
}

void Context::log(std::string_view name, double value) { services().metrics.log(name, value); }

void Context::log(std::string_view name, const torch::Tensor& value) {
  services().metrics.log(name, value);
}

void Context::step() {
  UnreducedGradients::instance().require_unchanged();
  at::autocast::clear_cache();  // A scope may span steps, and a stock optimizer leaves it stale.
  heartbeat();
  // A job may run for days, and by now its model, optimizer and first batch are all in place.
  if (!std::exchange(services().has_stepped, true)) {
    services().audit.run(services().group.devices(), "after the first step");
  }
  const std::int64_t step = ++services().steps;
  const Lockstep& lockstep = services().group.lockstep();
  lockstep.set_step(step);
  lockstep.board().publish_training_progress(
      lockstep.seat(), services().meters.pace.on_step(step, std::chrono::steady_clock::now()));
  services().meters.time.end_set_up();
  services().health.on_step(step);
  services().metrics.on_step(step);
  services().profile.on_step(step);
  services().boundary.on_step(step);
}

void Context::expect_steps(std::int64_t total) {
  if (total < 1) throw Error("ctx.expect_steps got {}. Give it a number from 1 up.", total);
  services().meters.pace.set_total_steps(total);
}

std::int64_t Context::steps() const { return services().steps; }
void Context::heartbeat() { services().group.note_progress(); }

}  // namespace ddplaunch
