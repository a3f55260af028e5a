// What frozen weights in Sharded blocks cost in backward, and in an export that leaves them out.

#include <ATen/record_function.h>

#include <mutex>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"

namespace {

using torch::Tensor;

// The values that `work` sends in one kind of collective. The profiler's name of each collective
// has that count, as in "reduce_scatter of 12 x Float".
std::int64_t values_sent_in(const std::string& collective, const std::function<void()>& work) {
  static std::mutex mutex;
  static std::vector<std::string> names;
  const auto callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call)
                                     -> std::unique_ptr<at::ObserverContext> {
        const std::scoped_lock lock(mutex);
        names.emplace_back(call.name());
        return nullptr;
      }).scopes({at::RecordScope::USER_SCOPE}));
  work();
  at::removeCallback(callback);
  std::int64_t values = 0;
  const std::string start = collective + " of ";
  for (const std::string& name : std::exchange(names, {})) {
    const std::size_t place = name.find(start);
    if (place != std::string::npos) values += std::stoll(name.substr(place + start.size()));
  }
  return values;
}

// Returns how many values of the blocks stay trainable.
std::int64_t freeze_all_but(const ModeTwins& twins, const std::vector<std::string>& trained) {
  std::int64_t values = 0;
  for (const auto& plain : twins.alone->named_parameters()) {
    const bool is_trained = std::ranges::count(trained, plain.key()) > 0;
    plain->requires_grad_(is_trained);
    twins.net->named_parameters()[plain.key()].requires_grad_(is_trained);
    if (is_trained && !plain.key().starts_with("0.")) values += plain->numel();
  }
  return values;
}

TEST(FineTuningTraffic, OnlyTrainedWeightsGetAGradientAndAreReduced) {
  const Residual middle;
  ModeTwins twins(Mode::kSharded, [&](Mode mode) {
    torch::nn::Sequential net(torch::nn::Linear(5, 7));
    for (int block = 0; block < 3; ++block) {
      add_block(net, mode, block == 1 && shards(mode) ? middle : Residual());
    }
    return net;
  });
  // Mixed blocks around a frozen one, frozen blocks only, and blocks that backward does not reach.
  for (const auto& trained : std::vector<std::vector<std::string>>{
           {"1.up.weight", "1.gain", "3.norm.bias"}, {"0.bias"}, {"3.down.weight"}, {"2.gain"}}) {
    const std::int64_t trainable = freeze_all_but(twins, trained);
    for (const std::int64_t rows : {7, 1}) {
      twins.zero_grad();
      EXPECT_EQ(values_sent_in("reduce_scatter", [&] { twins.backward(rows); }), trainable);
      EXPECT_EQ(middle->up->weight.storage().nbytes(), 0);
      twins.expect_same_gradients();
    }
    twins.zero_grad();
    const Tensor all = twins.batch(5);
    const auto with_recompute = [&] {
      const Tensor rows = own_rows(all);
      const Tensor output =
          ddplaunch::recompute([&](const Tensor& x) { return twins.net->forward(x); }, rows);
      ctx().backward(mean_loss(output), {.weight = rows.size(0)});
    };
    EXPECT_EQ(values_sent_in("reduce_scatter", with_recompute), trainable);
    mean_loss(twins.alone->forward(all)).backward();
    twins.expect_same_gradients();
  }
}

struct GradientProbe : torch::nn::Module {
  Tensor frozen = register_parameter("frozen", torch::ones({5}), /*requires_grad=*/false);
  Tensor trained = register_parameter("trained", torch::ones({5}));

  Tensor forward(const Tensor& x) const {
    EXPECT_FALSE(frozen.requires_grad());
    EXPECT_TRUE(trained.requires_grad());
    return x * frozen * trained;
  }
};

TEST(FineTuningTraffic, AutogradComputesNoFullGradientForAFrozenWeight) {
  ddplaunch::Sharded block(ctx(), std::make_shared<GradientProbe>());
  ctx().replicate(block);
  ctx().backward(block(five_wide(2)).sum());
  EXPECT_FALSE(block->named_parameters()["frozen"].grad().defined());
}

TEST(FineTuningTraffic, AnExportRenamesAndGathersOnlyWhatItsFilterKeeps) {
  const SharedDir dir;
  const ModeTwins twins(Mode::kSharded);
  const auto file = dir.path() / "adapter.safetensors";
  const auto filter = [](const std::string& name) -> std::optional<std::string> {
    if (!name.starts_with("2.up.")) return std::nullopt;
    return name.substr(5);
  };
  EXPECT_EQ(values_sent_in("export_weights",
                           [&] { ddplaunch::export_weights(twins.net, file, {}, filter); }),
            11 * 7 + 11);
  torch::nn::Linear up(7, 11);
  up->to(torch::kDouble);
  ddplaunch::load_weights(up, file);
  EXPECT_TRUE(near(up->weight, twins.alone->named_parameters()["2.up.weight"], 0));
}

}  // namespace
