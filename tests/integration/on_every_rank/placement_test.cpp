// Counts what crosses to the simulated devices, on which alone these tests run.

#include <ATen/DeviceAccelerator.h>

#include <thread>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/device_counts.h"
#include "tests/support/sim/ledger.h"

namespace {

// What has happened on this rank's device since the test began.
class Placement : public testing::Test {
 protected:
  void start_counting() {
    at::accelerator::resetPeakStats(ctx().device().index());
    start_ = sim::ledger(ctx().device().index());
  }

  std::int64_t added(std::int64_t sim::Ledger::* field) const {
    return sim::ledger(ctx().device().index()).*field - start_.*field;
  }

  void SetUp() override {
    ctx().step();
    Layers empty;
    ctx().replicate(empty);  // This frees the models of earlier tests.
    start_counting();
  }

  void TearDown() override {
    for (int device = 0; device < sim::kDevices; ++device) {
      EXPECT_EQ(sim::ledger(device).has_context, device == ctx().device().index()) << device;
    }
    EXPECT_EQ(added(&sim::Ledger::copies_from_other_devices), 0);
  }

 private:
  sim::Ledger start_;
};

struct Deep : Layers {
  static constexpr std::int64_t kBytes = std::int64_t{32} * 256 * 256 * 4;

  Deep() {
    for (int layer = 0; layer < 32; ++layer) {
      add(torch::nn::Linear(torch::nn::LinearOptions(256, 256).bias(false)));
    }
    register_parameter("tied", parameters()[0]);
    for (const auto& parameter : parameters()) parameter.requires_grad_(false);
  }
};

TEST_F(Placement, EachParameterCrossesOnceAndIsNeverThereTwice) {
  Deep net;
  ctx().replicate(net);
  EXPECT_EQ(added(&sim::Ledger::uploads), 32);
  EXPECT_EQ(added(&sim::Ledger::uploaded_bytes), Deep::kBytes);
  EXPECT_EQ(added(&sim::Ledger::downloads), 0);
  EXPECT_EQ(added(&sim::Ledger::bytes), Deep::kBytes);
  // Rank 0's weights come in bundles of 1 MiB, two at a time.
  EXPECT_LE(added(&sim::Ledger::peak_bytes), Deep::kBytes + (2 << 20));
  for (const auto& parameter : net.parameters()) EXPECT_EQ(parameter.device(), ctx().device());
}

TEST_F(Placement, AModelThatIsNotToMoveStaysWhereItIs) {
  Deep net;
  ctx().replicate(net, {.move = false});
  EXPECT_EQ(added(&sim::Ledger::peak_bytes), 0);
  EXPECT_TRUE(net.parameters()[5].is_cpu());
  EXPECT_TRUE(same_bits_on_all_ranks(net.parameters()[5]));
}

TEST_F(Placement, SavingAndRestoringAddNothingToTheDevice) {
  const SharedDir dir;
  Twins<Mlp> twins;
  ddplaunch::AdamW optimizer(twins.net.parameters());
  twins.replicated_backward(five_wide(9));
  optimizer.step();
  const auto weight = twins.net.out->weight.cpu();
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("net", twins.net).track("alone", twins.alone).track("optimizer", optimizer);
  start_counting();
  checkpoints.save();
  EXPECT_EQ(added(&sim::Ledger::uploads), 0);
  twins.net.out->weight.detach().zero_();
  checkpoints.restore();
  ddplaunch::export_weights(twins.net, dir.path() / "net.safetensors");
  ddplaunch::load_weights(twins.alone, dir.path() / "net.safetensors");
  EXPECT_LE(added(&sim::Ledger::peak_bytes), 4 * 8);  // The check for NaN takes 4 norms.
  EXPECT_EQ(added(&sim::Ledger::uploads), 4 * 5);     // Two modules, two moments, and the load.
  EXPECT_TRUE(twins.net.out->weight.cpu().equal(weight));
  twins.expect_to_follow(five_wide);
}

TEST_F(Placement, AStepMovesNoWeightsAndHoldsNothingBack) {
  Twins<Mlp> twins;
  ddplaunch::AdamW optimizer(twins.net.parameters());
  const auto batch = five_wide(12);
  DeviceCounts before;
  for (int step = 0; step < 6; ++step) {
    if (step == 3) {  // The buckets and the optimizer's state are in place.
      start_counting();
      before = device_counts();
    }
    optimizer.zero_grad();
    twins.replicated_backward(batch);
    optimizer.step();
  }
  EXPECT_EQ((device_counts() - before).host_waits, 0);
  EXPECT_EQ(added(&sim::Ledger::uploads), 0);
  EXPECT_EQ(added(&sim::Ledger::downloads), 0);
  EXPECT_LE(added(&sim::Ledger::bytes), 3 * 4);  // The check for NaN keeps the latest losses.
}

constexpr std::int64_t kBlockBytes = std::int64_t{2} * (256 * 256 + 256) * 4;

torch::nn::Sequential sixteen_blocks(Mode mode) {
  torch::nn::Sequential net;
  for (int block = 0; block < 16; ++block) {
    add_block(net, mode,
              Nested(torch::nn::Linear(256, 256), torch::nn::Tanh(), torch::nn::Linear(256, 256)));
  }
  return net;
}

// Returns the optimizer, with its state.
std::unique_ptr<ddplaunch::AdamW> take_steps(torch::nn::Sequential& net) {
  auto optimizer = std::make_unique<ddplaunch::AdamW>(net->parameters());
  for (int step = 0; step < 3; ++step) {
    optimizer->zero_grad();
    for (const bool sync : {false, true}) {
      ctx().backward(mean_loss(net->forward(shared_randn({2, 256}))), {.sync = sync});
    }
    optimizer->step();
  }
  return optimizer;
}

TEST_F(Placement, OfShardedBlocksOnlyTheShardIsPlacedSavedOrLoaded) {
  const SharedDir dir;
  auto net = sixteen_blocks(Mode::kSharded);
  EXPECT_EQ(added(&sim::Ledger::peak_bytes), 0);
  ctx().replicate(net);
  std::int64_t shard_bytes = 0;
  for (const auto& shard : net->parameters()) {
    shard_bytes += static_cast<std::int64_t>(shard.nbytes());
  }
  EXPECT_EQ(ctx().sum(shard_bytes), 16 * kBlockBytes);
  EXPECT_EQ(added(&sim::Ledger::uploaded_bytes), shard_bytes);
  EXPECT_EQ(added(&sim::Ledger::peak_bytes), shard_bytes);

  const auto optimizer = take_steps(net);
  start_counting();
  auto checkpoints = ctx().checkpoints(dir.path());
  checkpoints.track("net", net).track("optimizer", *optimizer).save();
  checkpoints.restore();
  ddplaunch::export_weights(net, dir.path() / "net.safetensors");
  ddplaunch::load_weights(net, dir.path() / "net.safetensors");
  EXPECT_LE(added(&sim::Ledger::peak_bytes), 64 * 8);  // The check for NaN takes 64 norms.
}

class FourDevices : public Placement {};

TEST_F(FourDevices, PeaksUnderTwoFifthsOfAWholeReplica) {
  auto net = sixteen_blocks(Mode::kSharded);
  ctx().replicate(net);
  take_steps(net);
  // Parameters, gradients and two moments, with none of what a whole replica needs besides.
  const double part = static_cast<double>(added(&sim::Ledger::peak_bytes)) / (kBlockBytes * 4 * 16);
  std::cout << "the peak is " << part << " of a whole replica\n";
  EXPECT_LT(part, 0.4);
}

TEST_F(FourDevices, MatricesIn16BitsTakeAThirdOffTheTrafficAndLeaveNoCastsBehind) {
  std::vector<double> traffic;
  std::vector<double> held_for_backward;
  for (const bool gathers_16_bit : {false, true}) {
    auto net = sixteen_blocks(Mode::kSharded);
    ctx().replicate(net, {.gather_16_bit = gathers_16_bit});
    const auto casts = ctx().autocast(torch::kBFloat16);
    const DeviceCounts before = device_counts();
    start_counting();
    const auto loss = net->forward(shared_randn({1, 256})).sum();
    held_for_backward.push_back(static_cast<double>(added(&sim::Ledger::bytes)) /
                                (16 * kBlockBytes));
    ctx().backward(loss);
    traffic.push_back(static_cast<double>((device_counts() - before).collective_bytes));
  }
  EXPECT_NEAR(traffic[1] / traffic[0], 2.0 / 3, 0.01);
  EXPECT_GT(held_for_backward[0], 0.45);
  EXPECT_LT(held_for_backward[1], 0.01);
}

TEST_F(Placement, EachGradientStartsAtAMultipleOf16Bytes) {
  for (const Mode mode : {Mode::kWhole, Mode::kBoth}) {
    ModeTwins twins(mode, three_blocks, {}, torch::kFloat);
    twins.backward(4);
    for (const auto& parameter : twins.net->named_parameters()) {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(parameter->grad().data_ptr()) % 16, 0)
          << parameter.key();
    }
  }
}

TEST_F(Placement, ABucketDoesNotWaitForABlockOrANormNearTheInput) {
  torch::nn::Sequential net(torch::nn::Linear(5, 7), ddplaunch::SyncBatchNorm(ctx(), 7));
  add_block(net, Mode::kSharded, Residual());
  torch::nn::Linear last(7, 4096);
  net->push_back(last);
  ctx().replicate(net, {.bucket_bytes = 1024});
  auto x = five_wide(4);
  for (int layer = 0; layer < 3; ++layer) x = net->begin()[layer].forward(x);
  const DeviceCounts before = device_counts();
  std::int64_t sent_before_the_block = 0;
  x.register_hook([&](const torch::Tensor& /*gradient*/) {
    sent_before_the_block = (device_counts() - before).collective_bytes;
  });
  ctx().backward(last(x).sum());
  EXPECT_EQ(sent_before_the_block, 2 * 8 * 4096 * 4);
}

TEST_F(Placement, TheFirstBucketIsGatheredBeforeTheLastIsUpdated) {
  Layers net;
  for (const char* name : {"first", "second"}) net.register_parameter(name, torch::zeros(8 << 20));
  ctx().replicate(net, {.split = ddplaunch::Split::kState});
  ctx().backward(net.parameters()[0].sum() + net.parameters()[1].sum());
  const DeviceCounts before = device_counts();
  std::vector<std::int64_t> gathered;
  ddplaunch::ElementwiseOptimizer(net.parameters(), 1, 0, [&](const auto& /*update*/) {
    gathered.push_back((device_counts() - before).collective_bytes >> 20);
  }).step();
  EXPECT_THAT(gathered, testing::ElementsAre(0, 32));
}

TEST_F(FourDevices, TheNextBlockIsOnItsWayInForwardAndInBackward) {
  std::vector<std::int64_t> held;
  const auto note = [&] { held.push_back(added(&sim::Ledger::bytes) / kBlockBytes); };
  torch::nn::Sequential net;
  for (int block = 0; block < 3; ++block) {
    const torch::nn::Functional watcher([&](const torch::Tensor& x) {
      note();
      x.register_hook([&](const torch::Tensor& /*gradient*/) { note(); });
      return x * 1;
    });
    add_block(net, Mode::kSharded,
              Nested(torch::nn::Linear(256, 256), torch::nn::Linear(256, 256), watcher));
  }
  net->to(ctx().device());
  for (const auto& parameter : net->parameters()) parameter.requires_grad_(false);
  const torch::nn::Linear first(1, 256);
  first->weight.requires_grad_(false);
  ctx().replicate(first);
  start_counting();
  for (int pass = 0; pass < 2; ++pass) {
    held.clear();
    ctx().backward(net->forward(shared_randn({1, 256}) + first->bias).sum());
  }
  EXPECT_THAT(held, testing::ElementsAre(2, 2, 1, 2, 2, 1));
  EXPECT_LT(added(&sim::Ledger::bytes), kBlockBytes / 100);
}

TEST_F(FourDevices, SplitStateHoldsAQuarterOfGradientsAndMoments) {
  auto net = sixteen_blocks(Mode::kWhole);
  ctx().replicate(net, {.split = ddplaunch::Split::kState});
  const auto optimizer = take_steps(net);
  EXPECT_NEAR(static_cast<double>(added(&sim::Ledger::bytes)) / (16 * kBlockBytes), 1.75, 0.01);
}

TEST_F(Placement, ScatterCopiesOnlyTheSliceAndOnlyOnce) {
  const auto batch = torch::ones({100, 7});
  const auto slice = ctx().scatter(batch, 1);
  const auto bytes = static_cast<std::int64_t>(slice.nbytes());
  EXPECT_EQ(slice.size(1), own_rows(batch.t()).size(0));
  EXPECT_EQ(added(&sim::Ledger::uploads), 1);
  EXPECT_EQ(added(&sim::Ledger::pinned_uploads), 1);
  EXPECT_EQ(added(&sim::Ledger::uploaded_bytes), bytes);
  EXPECT_EQ(added(&sim::Ledger::peak_bytes), bytes);
}

TEST_F(Placement, TheLoaderCopiesEachSliceOnceAndHoldsFewWhateverTheDatasetsSize) {
  for (const int workers : {0, 2}) {
    for (const std::int64_t steps : {20, 200}) {
      constexpr std::int64_t kSliceBytes = std::int64_t{2} * (64 + 1) * 4;
      const std::int64_t batch_size = std::int64_t{2} * ctx().world_size();
      start_counting();
      auto loader =
          ctx().loader(torch::ones({steps * batch_size, 64}), torch::ones(steps * batch_size),
                       {.global_batch_size = batch_size, .workers = workers});
      for (auto& batch : loader) EXPECT_EQ(batch.target.device(), ctx().device());
      EXPECT_EQ(added(&sim::Ledger::uploads), 2 * steps);
      EXPECT_EQ(added(&sim::Ledger::pinned_uploads), 2 * steps);
      EXPECT_EQ(added(&sim::Ledger::uploaded_bytes), steps * kSliceBytes);
      EXPECT_LE(added(&sim::Ledger::peak_bytes), (1 + 2 * workers) * kSliceBytes);
    }
  }
}

// As a dataset that writes torch::kCUDA does, this names no index.
struct MadeOnTheDevice : torch::data::Dataset<MadeOnTheDevice> {
  torch::data::Example<> get(std::size_t /*index*/) override {
    return {torch::ones(2, at::kPrivateUse1), torch::ones(1, at::kPrivateUse1)};
  }
  std::optional<std::size_t> size() const override { return 24; }
};

TEST_F(Placement, PrefetchThreadsStartOnTheRanksDevice) {
  for (auto& batch : ctx().loader(MadeOnTheDevice(), {.global_batch_size = 6, .workers = 3})) {
    EXPECT_EQ(batch.data.device(), ctx().device());
  }
  EXPECT_EQ(added(&sim::Ledger::uploads), 0);
}

TEST_F(Placement, AThreadThatCallsTheContextIsPutOnTheRanksDevice) {
  auto loader = ctx().loader(torch::ones({6, 2}), torch::ones(6), {.global_batch_size = 6});
  const auto expect_own_device = [] {
    EXPECT_EQ(torch::ones(1, at::kPrivateUse1).device().index(), ctx().local_rank());
  };
  std::thread([&] {
    ctx().scatter(torch::ones(6));
    expect_own_device();
  }).join();
  std::thread([&] {
    loader.begin();
    expect_own_device();
  }).join();
}

struct TwoHalves : Layers {
  torch::nn::Linear hidden = add(torch::nn::Linear(5, 8));
  torch::nn::Linear out = add(torch::nn::Linear(8, 2));

  TwoHalves() {
    const torch::Device own = ctx().device();
    hidden->to(own);
    out->to(torch::Device(own.type(), static_cast<c10::DeviceIndex>(own.index() + 1)));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    return out(hidden(x).tanh().to(out->weight.device()));
  }
};

// For a job with --devices 0,2.
TEST(Spread, AModelOverTwoDevicesGetsOneProcesssGradients) {
  Twins<TwoHalves> twins({.move = false});
  EXPECT_NE(twins.net.out->weight.device(), twins.net.hidden->weight.device());
  twins.expect_to_follow(five_wide);
  for (int device = 0; device < sim::kDevices; ++device) {
    EXPECT_EQ(sim::ledger(device).has_context, device / 2 == ctx().rank()) << device;
  }
}

// 16 equal blocks, whose activations are much larger than their weights.
std::int64_t activation_peak(Mode mode, bool recomputes, DeviceCounts& counts) {
  torch::nn::Sequential net;
  for (int block = 0; block < 16; ++block) {
    add_block(net, mode,
              Nested(torch::nn::LayerNorm(std::vector{8L}), torch::nn::Linear(8, 32),
                     torch::nn::GELU(), torch::nn::Linear(32, 8)));
  }
  ctx().replicate(net);
  const torch::Tensor input = shared_randn({2048, 8});
  at::accelerator::resetPeakStats(ctx().device().index());
  const std::int64_t before = sim::ledger(ctx().device().index()).bytes;
  const DeviceCounts earlier = device_counts();
  torch::Tensor x = input;
  for (auto& block : *net) {
    const auto residual = [&](const torch::Tensor& y) { return y + block.forward(y); };
    x = recomputes ? ddplaunch::recompute(residual, x) : residual(x);
  }
  ctx().backward(x.sum());
  counts = device_counts() - earlier;
  return sim::ledger(ctx().device().index()).peak_bytes - before;
}

TEST_F(FourDevices, RecomputeKeepsUnderAQuarterOfTheActivationsAndGathersNoMore) {
  for (const Mode mode : {Mode::kWhole, Mode::kSharded}) {
    DeviceCounts plain;
    DeviceCounts recomputed;
    const auto usual = static_cast<double>(activation_peak(mode, false, plain));
    const double part = static_cast<double>(activation_peak(mode, true, recomputed)) / usual;
    std::cout << "with recompute, activations peak at " << part << " of the usual\n";
    EXPECT_LT(part, 0.25);
    EXPECT_EQ(recomputed.collective_bytes, plain.collective_bytes);
  }
}

}  // namespace
