// SyncBatchNorm, against BatchNorm in one process with the whole batch.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/support/error_from.h"

namespace {

using torch::nn::BatchNormOptions;

class SyncBatchNorm : public testing::TestWithParam<Mode> {
 protected:
  // The twin that is alone is built second, and gets LibTorch's layers.
  static ModeTwins make_twins(const BatchNormOptions& options = 3,
                              torch::Dtype dtype = torch::kDouble) {
    const auto build = [options, built = 0](Mode mode) mutable {
      namespace nn = torch::nn;
      const bool is_alone = built++ > 0;
      Nested block(nn::Linear(7, 12));
      block->push_back(nn::Unflatten(nn::UnflattenOptions(1, {3, 2, 2})));
      is_alone ? block->push_back(nn::BatchNorm2d(options))
               : block->push_back(ddplaunch::SyncBatchNorm(ctx(), options));
      block->push_back(nn::ReLU(nn::ReLUOptions(/*inplace=*/true)));
      block->push_back(nn::Flatten());
      block->push_back(nn::Linear(12, 2));
      nn::Sequential net(nn::Linear(5, 7));
      is_alone ? net->push_back(nn::BatchNorm1d(7))
               : net->push_back(ddplaunch::SyncBatchNorm(ctx(), 7));
      add_block(net, mode, block);
      return net;
    };
    return ModeTwins(GetParam(), build, {.buffers = ddplaunch::Buffers::kLocal, .bucket_bytes = 1},
                     dtype);
  }

  static void expect_same_buffers(const ModeTwins& twins) {
    const auto expected = twins.alone->named_buffers();
    EXPECT_EQ(twins.net->named_buffers().keys(), expected.keys());
    for (const auto& buffer : twins.net->named_buffers()) {
      EXPECT_TRUE(near(*buffer, expected[buffer.key()], 1e-10)) << buffer.key();
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, SyncBatchNorm,
                         testing::Values(Mode::kWhole, Mode::kSplit, Mode::kSharded), name_of_mode);

TEST_P(SyncBatchNorm, EvenUnevenAndEmptySlicesWithEachOption) {
  for (const auto& options :
       {BatchNormOptions(3), BatchNormOptions(3).affine(false).eps(0.1).momentum(std::nullopt),
        BatchNormOptions(3).track_running_stats(false)}) {
    ModeTwins twins = make_twins(options);
    twins.expect_to_follow(1e-9);
    expect_same_buffers(twins);
    twins.net->eval();
    twins.alone->eval();
    const auto all = twins.batch(9);
    EXPECT_TRUE(near(twins.net->forward(own_rows(all)), own_rows(twins.alone->forward(all)), 1e-9));
  }
}

TEST_P(SyncBatchNorm, AccumulatesUnequalMicroBatches) {
  ModeTwins twins = make_twins();
  for (const std::int64_t rows : {2, 9, 5}) {
    const auto all = twins.batch(rows);
    twins.replicated_backward(all, /*sync=*/rows == 5);
    (mean_loss(twins.alone->forward(all)) * rows / 16).backward();
  }
  twins.expect_same_gradients(1e-9);
}

TEST_P(SyncBatchNorm, SamplesWithNoLossStillCountInTheStatistics) {
  ModeTwins twins = make_twins();
  const auto all = twins.batch(12);
  const std::int64_t labelled = ctx().is_main() ? 2 : 0;
  ctx().backward(mean_loss(twins.net->forward(own_rows(all)).narrow(0, 0, labelled)),
                 {.weight = labelled});
  mean_loss(twins.alone->forward(all).narrow(0, 0, 2)).backward();
  twins.expect_same_gradients(1e-9);
}

TEST_P(SyncBatchNorm, AStepWithNoSampleChangesNothing) {
  ModeTwins twins = make_twins();
  twins.replicated_backward(twins.batch(0));
  expect_same_buffers(twins);
}

TEST(SyncBatchNormAlone, SixteenBitsChannelsLastAndAFarMean) {
  for (const auto& [dtype, offset, tolerance] : {std::tuple(torch::kBFloat16, 1.0, 0.04),
                                                 {torch::kHalf, 1.0, 0.005},
                                                 {torch::kFloat, 1e3, 1e-3}}) {
    ddplaunch::SyncBatchNorm layer(ctx(), 3);
    layer->to(ctx().device());
    const auto all = (shared_randn({9, 3, 4, 5}) + offset)
                         .to(dtype, false, false, at::MemoryFormat::ChannelsLast);
    const auto slopes = shared_randn(all.sizes());
    const auto own = own_rows(all).detach().requires_grad_();
    const auto output = layer(own);
    const auto gradient = torch::autograd::grad({(output * own_rows(slopes)).sum()}, {own})[0];

    const auto exact = all.to(torch::kDouble).requires_grad_();
    const auto expected = torch::batch_norm(exact, {}, {}, {}, {}, true, 0, 1e-5, false);
    (expected * slopes).sum().backward();
    EXPECT_TRUE(near(output, own_rows(expected).to(dtype), tolerance));
    EXPECT_TRUE(near(gradient, own_rows(exact.grad()).to(dtype), tolerance));
    EXPECT_THAT(error_from([&] { layer(five_wide(2)); }), testing::HasSubstr("[samples, 3, ...]"));
  }
}

}  // namespace
