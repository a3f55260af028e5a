// What the network carries in a job of two nodes, with two ranks and one replica on each.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/tcp_bytes.h"

namespace {

class AcrossNodes : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, AcrossNodes, every_mode(), name_of_mode);

TEST_P(AcrossNodes, EachNodeGetsOneCopyOfTheGradientsInAStep) {
  constexpr std::int64_t kWidth = 512;
  torch::nn::Sequential net;
  for (int block = 0; block < 2; ++block) {
    add_block(net, GetParam(), torch::nn::Linear(kWidth, kWidth));
  }
  ctx().replicate(net, {.split = split_for(GetParam())});
  ddplaunch::SGD optimizer(net->parameters(), 0.1);
  ctx().barrier();
  const std::int64_t before = bytes_received_over_tcp();
  ctx().barrier();
  for (const bool sync : {false, false, true}) {
    // Each block runs twice.
    const auto output = net->forward(net->forward(torch::ones({1, kWidth})));
    ctx().backward(output.sum(), {.sync = sync});
  }
  optimizer.step();
  const auto bytes = static_cast<double>(mesh().shard.sum(bytes_received_over_tcp() - before));
  EXPECT_NEAR(bytes / (2 * kWidth * kWidth * sizeof(float)), 1, 0.05);
}

}  // namespace
