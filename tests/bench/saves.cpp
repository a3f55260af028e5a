#include "tests/bench/saves.h"

#include <fmt/ranges.h>

#include <map>

#include "tests/bench/figures.h"
#include "tests/bench/models.h"

namespace {

int print_worst(ddplaunch::Context& ctx, std::map<std::string, double> figures) {
  for (auto& [name, figure] : figures) {
    ctx.all_reduce(torch::from_blob(&figure, {}, torch::kDouble), ddplaunch::Op::kMax);
  }
  if (ctx.is_main()) fmt::print("{}\n", figures);
  return 0;
}

}  // namespace

int time_saves(ddplaunch::Context& ctx, const std::filesystem::path& directory) {
  constexpr int kRounds = 5;
  constexpr int kStepsBesideAWrite = 10;
  Workload wide = make_workload("wide");
  ctx.replicate(wide.model);
  ddplaunch::AdamW optimizer(wide.model->parameters(), 1e-5);
  auto checkpoints = ctx.checkpoints(directory, {.keep = 1});
  checkpoints.track("model", wide.model).track("optimizer", optimizer);
  const auto x = torch::randn(wide.input_shape, ctx.device());
  const auto take_steps = [&] {
    for (int step = 0; step < kStepsBesideAWrite; ++step) {
      optimizer.zero_grad();
      ctx.backward(wide.model->forward(x).square().mean());
      optimizer.step();
      ctx.step();
    }
    checkpoints.wait();
    ctx.barrier();
  };

  take_steps();
  std::vector<double> stock;
  std::vector<double> pauses;
  std::vector<double> drag;
  for (int round = 0; round < kRounds; ++round) {
    const double alone = milliseconds_for(take_steps);
    pauses.push_back(milliseconds_for([&] { checkpoints.save(); }));
    drag.push_back(milliseconds_for(take_steps) - alone);
    stock.push_back(milliseconds_for([&] {
      if (!ctx.is_main()) return;
      torch::save(wide.model, (directory / "model.pt").string());
      torch::save(optimizer, (directory / "optimizer.pt").string());
    }));
    if (ctx.is_main()) {  // Overwriting them would cost torch::save more than new files do.
      remove(directory / "model.pt");
      remove(directory / "optimizer.pt");
    }
    ctx.barrier();
  }
  return print_worst(ctx, {{"first_pause_ms", pauses[0]},
                           {"pause_ms", median_after_warm_up(pauses)},
                           {"drag_ms", median_after_warm_up(drag)},
                           {"torch_save_ms", median_after_warm_up(stock)}});
}

int weigh_restore(ddplaunch::Context& ctx, const std::filesystem::path& directory, int megabytes) {
  // A fifth is in the largest tensor, whose layout is not the file's. Nothing is freed before the
  // restore, which could then reuse that memory unseen.
  const std::int64_t rows = std::int64_t{megabytes} * 50;
  torch::nn::Module model;
  const auto largest =
      model.register_buffer("largest", torch::ones({1000, rows}, ctx.device()).t());
  for (int part = 0; part < 40; ++part) {
    model.register_buffer(std::to_string(part), torch::ones({rows, 100}, ctx.device()));
  }
  auto checkpoints = ctx.checkpoints(directory);
  checkpoints.track("model", model);
  std::ofstream("/proc/self/clear_refs") << "5";  // Sets the peak to the present size.
  const double before = peak_mib();
  if (!checkpoints.restore()) checkpoints.save();
  return print_worst(ctx, {{"extra_mib", peak_mib() - before},
                           {"largest_mib", static_cast<double>(largest.nbytes()) / (1 << 20)}});
}
