#include "tests/bench/recovery.h"

#include <fmt/format.h>
#include <unistd.h>

#include "tests/bench/figures.h"
#include "tests/bench/models.h"

namespace {

constexpr std::int64_t kStepsPerDigest = 50;

std::size_t digest_of_weights(const torch::nn::Module& model) {
  std::size_t digest = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    const torch::Tensor values = parameter.cpu();
    digest =
        31 * digest + std::hash<std::string_view>()(
                          {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  }
  return digest;
}

}  // namespace

void train_until_killed(ddplaunch::Context& ctx, const std::filesystem::path& directory) {
  ctx.seed(0);
  Workload workload = make_workload("transformer");
  ctx.replicate(workload.model);
  ddplaunch::AdamW optimizer(workload.model->parameters(), 1e-4);
  auto checkpoints = ctx.checkpoints(directory, {.interval = std::chrono::seconds(60)});
  checkpoints.track("model", workload.model).track("optimizer", optimizer).restore();
  fmt::print("step {} {} {} 0 0\n", ctx.steps(), ctx.rank(), getpid());
  while (true) {
    const auto [x, y] = workload.draw_batch();
    optimizer.zero_grad();
    ctx.backward(
        torch::cross_entropy_loss(workload.model->forward(x.to(ctx.device())), y.to(ctx.device())));
    optimizer.step();
    const double milliseconds = milliseconds_for([&] { ctx.step(); });
    fmt::print("step {} {} {} {} {}\n", ctx.steps(), ctx.rank(), getpid(), milliseconds / 1000,
               ctx.steps() % kStepsPerDigest == 0 ? digest_of_weights(*workload.model) : 0);
  }
}
