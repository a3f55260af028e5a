#include "tests/bench/steps.h"

#include <ATen/DeviceAccelerator.h>
#include <fmt/ranges.h>
#include <torch/torch.h>

#include "tests/bench/figures.h"
#include "tests/bench/models.h"
#include "tests/support/device_counts.h"

namespace {

constexpr int kGroupsOfSteps = 5;

Workload placed_workload(ddplaunch::Context& ctx, const StepOptions& options) {
  torch::manual_seed(0);
  const bool full_size = options.full_size || ctx.device().is_cuda();
  ddplaunch::Context* const sharding = options.mode == "sharded" ? &ctx : nullptr;
  Workload workload = options.model.empty()
                          ? make_workload(options.workload, {options.times, full_size, sharding,
                                                             options.tensor > 1 ? &ctx : nullptr})
                          : describe_workload(options.workload, full_size);
  if (!options.model.empty()) {
    workload.model =
        torch::nn::Sequential(ddplaunch::CompiledModule(options.model, {.shard_blocks = sharding}));
  }
  if (options.batch > 0) workload.input_shape[0] = options.batch;
  at::globalContext().setBenchmarkCuDNN(workload.mixed_precision);
  if (options.mode == "floor") {
    workload.model->to(ctx.device());
  } else {
    const bool splits = options.mode == "split" || options.mode == "sharded";
    ctx.replicate(workload.model,
                  {.split = splits ? ddplaunch::Split::kState : ddplaunch::Split::kNone,
                   .static_graph = true,
                   .gather_16_bit = true});
  }
  return workload;
}

class Trainer {
 public:
  Trainer(ddplaunch::Context& ctx, const StepOptions& options)
      : ctx_(ctx),
        is_floor_(options.mode == "floor"),
        is_captured_(options.mode == "graph"),
        is_exported_(!options.model.empty()),
        float32_(options.float32),
        logs_(options.logs),
        workload_(placed_workload(ctx, options)),
        parameters_(workload_.model->parameters()),
        optimizer_(parameters_, torch::optim::AdamWOptions(options.learning_rate)) {
    torch::manual_seed(1 + ctx.rank() / options.tensor);
    for (int number = 0; number < workload_.micro_batches; ++number) {
      const auto [x, y] = workload_.draw_batch();
      batches_.emplace_back(x.to(ctx.device()), y.to(ctx.device()));
    }
  }

  std::vector<torch::data::Example<>>& batches() { return batches_; }
  int usual_steps() const { return workload_.steps; }
  std::int64_t items() const { return std::ssize(batches_) * batches_[0].target.numel(); }

  // Returns the last micro-batch's loss, without waiting for it.
  torch::Tensor step() {
    if (is_floor_) return compute_gradients();
    torch::Tensor loss = is_captured_ ? captured_() : work();
    ctx_.step();
    return loss;
  }

  torch::Tensor compute_gradients() {
    optimizer_.zero_grad();
    torch::Tensor loss;
    for (const auto& batch : batches_) {
      loss = forward(batch);
      is_floor_ ? loss.backward() : ctx_.backward(loss, {.sync = &batch == &batches_.back()});
    }
    return loss.detach();
  }

  void update() {
    workload_.mixed_precision ? ctx_.clip_and_step(optimizer_, 1.0) : optimizer_.step();
  }

 private:
  using Work = std::function<torch::Tensor()>;

  torch::Tensor work() {
    torch::Tensor loss = compute_gradients();
    update();
    if (logs_) ctx_.log("loss", loss);
    return loss;
  }

  torch::Tensor forward(const torch::data::Example<>& batch) {
    const auto casts =
        ctx_.autocast(workload_.mixed_precision && !float32_ ? torch::kBFloat16 : torch::kFloat);
    using Tensors = std::vector<torch::Tensor>;
    if (is_exported_) {
      return workload_.model->forward<Tensors>(Tensors{batch.data, batch.target}).at(0);
    }
    return torch::cross_entropy_loss(workload_.model->forward(batch.data), batch.target);
  }

  ddplaunch::Context& ctx_;
  bool is_floor_;
  bool is_captured_;
  bool is_exported_;
  bool float32_;
  bool logs_;
  Workload workload_;
  std::vector<torch::Tensor> parameters_;
  ddplaunch::AdamW optimizer_;
  std::vector<torch::data::Example<>> batches_;
  ddplaunch::CapturedStep<Work> captured_ = ctx_.capture(Work([this] { return work(); }));
};

double peak_device_mib(torch::Device device) {
  const auto bytes = at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak;
  return static_cast<double>(bytes) / (1 << 20);
}

}  // namespace

void await_device(const ddplaunch::Context& ctx) {
  if (ctx.device().is_cuda()) torch::cuda::synchronize(ctx.device().index());
}

StepResult time_steps(ddplaunch::Context& ctx, const StepOptions& options) {
  Trainer trainer(ctx, options);
  const int steps = options.count > 0 ? options.count : trainer.usual_steps();
  const int groups = std::min(steps, kGroupsOfSteps);
  std::vector<double> step_ms;
  std::vector<double> losses;
  ctx.barrier();
  for (int group = 1; group <= groups; ++group) {
    std::vector<torch::Tensor> on_device(steps * group / groups - losses.size());
    const double group_ms = milliseconds_for([&] {
      for (torch::Tensor& loss : on_device) loss = trainer.step();
      await_device(ctx);
    });
    step_ms.push_back(group_ms / static_cast<double>(on_device.size()));
    for (const torch::Tensor& loss : on_device) losses.push_back(loss.item<double>());
  }
  return {median_after_warm_up(step_ms), ctx.world_size() / options.tensor * trainer.items(),
          losses};
}

void time_wait_for_data(ddplaunch::Context& ctx, const StepOptions& options,
                        const std::string& tokens) {
  Trainer trainer(ctx, options);
  const auto shape = trainer.batches()[0].data.sizes().vec();
  auto loader = ctx.loader(ddplaunch::TokenDataset({tokens}, shape[1]),
                           {.global_batch_size = shape[0] * ctx.world_size(), .shuffle = true});
  auto next = loader.begin();
  double data_ms = 0;
  const double all_ms = milliseconds_for([&] {
    for (int step = 0; step < trainer.usual_steps(); ++step) {
      for (auto& batch : trainer.batches()) {
        batch = {next->data, next->target.flatten()};
        data_ms += milliseconds_for([&] { ++next; });
      }
      trainer.step();
      await_device(ctx);  // Otherwise the loader would wait for the device.
    }
  });
  const auto share = torch::tensor(data_ms / all_ms);
  ctx.all_reduce(share, ddplaunch::Op::kMax);
  if (ctx.is_main()) fmt::print("{{\"share_of_data\": {}}}\n", share.item<double>());
}

void count_step(ddplaunch::Context& ctx, const StepOptions& options) {
  at::globalContext().setSDPUseCuDNN(false);  // The stand-in has no cuDNN.
  Trainer trainer(ctx, options);
  trainer.step();
  const DeviceCounts start = device_counts();
  trainer.compute_gradients();
  const DeviceCounts before_update = device_counts();
  trainer.update();
  const DeviceCounts update = device_counts() - before_update;
  ctx.step();
  const DeviceCounts all = device_counts() - start;
  if (!ctx.is_main()) return;
  fmt::print(
      R"({{"host_waits": {}, "launches": {}, "launches_in_update": {}, "collective_bytes": {}}})"
      "\n",
      all.host_waits, all.launches, update.launches, all.collective_bytes);
}

void print_result(ddplaunch::Context& ctx, const StepResult& result) {
  const auto peak =
      torch::tensor(ctx.device().is_cpu() ? peak_mib() : peak_device_mib(ctx.device()));
  ctx.all_reduce(peak, ddplaunch::Op::kMax);
  if (!ctx.is_main()) return;
  fmt::print(R"({{"step_ms": {}, "items": {}, "peak_mib": {}, "losses": {}}})"
             "\n",
             result.step_ms, result.items, peak.item<double>(), result.losses);
}
