// Attention and RNNs, for which a GPU has kernels of its own with rules of their own.

#include "tests/integration/on_every_rank/mode_twins.h"

namespace {

namespace nn = torch::nn;

class Sequences : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, Sequences, testing::Values(Mode::kWhole, Mode::kSplit, Mode::kSharded),
                         name_of_mode);

// Its sizes are ones that cuDNN takes: 2 heads of 64 values, over 128 positions.
struct AttentionImpl : nn::Module {
  nn::Linear project = register_module("project", nn::Linear(5, 128));
  torch::Tensor positions = register_parameter("positions", torch::randn({128, 64}));

  torch::Tensor forward(const torch::Tensor& x) {
    const auto heads = project(x).view({x.size(0), 2, 1, 64}) + positions;
    return torch::scaled_dot_product_attention(heads, heads, heads, {}, 0, /*is_causal=*/true)
        .to(torch::kFloat);
  }
};
TORCH_MODULE(Attention);

nn::Sequential attention(Mode mode) {
  nn::Sequential net;
  add_block(net, mode, Attention());
  return net;
}

TEST_P(Sequences, SixteenBitAttentionTakesEmptySlices) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf}) {
    ModeTwins twins(GetParam(), attention, {}, torch::kFloat);
    const auto casts = ctx().autocast(dtype);
    // A lone rank never gets an empty slice of a batch, so here every rank has one.
    ctx().backward(twins.net->forward(twins.batch(0)).sum(), {.weight = 0, .sync = false});
    twins.backward(1);
    twins.expect_same_gradients(1e-3);
    twins.expect_to_follow(1e-3);
  }
}

// What flatten_parameters() does on a GPU. Elsewhere that function does nothing.
void move_into_one_block(const std::vector<torch::Tensor>& weights) {
  const torch::NoGradGuard no_grad;
  const at::AutoDispatchBelowADInplaceOrView as_inside_a_kernel;
  const auto block = nn::utils::parameters_to_vector(weights);
  std::int64_t start = 0;
  for (const auto& weight : weights) {
    weight.set_(block.narrow(0, start, weight.numel()).view_as(weight));
    start += weight.numel();
  }
}

struct RecurrentImpl : nn::Module {
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(1, 3).num_layers(2)));

  torch::Tensor forward(const torch::Tensor& x) {
    if (flattens_in_forward) flatten();
    return std::get<0>(lstm(x.t().unsqueeze(2))).select(0, -1);
  }

  void flatten() {
    move_into_one_block(lstm->parameters());
    lstm->flatten_parameters();
  }

  bool flattens_in_forward = false;
};
TORCH_MODULE(Recurrent);

nn::Sequential recurrent(Mode mode) {
  nn::Sequential net;
  add_block(net, mode, Recurrent());
  return net;
}

TEST_P(Sequences, AnRnnFollowsOneProcess) { ModeTwins(GetParam(), recurrent).expect_to_follow(); }

TEST(SequencesFlattened, AnRnnMayMoveItsWeightsAfterReplicate) {
  for (const Mode mode : {Mode::kWhole, Mode::kSplit}) {
    ModeTwins twins(mode, recurrent);
    ddplaunch::AdamW own(twins.net->parameters(), 0.01);
    torch::optim::AdamW plain(twins.alone->parameters(), 0.01);
    auto& layer = twins.net->at<RecurrentImpl>(0);
    twins.train(own, plain);
    layer.flatten();
    twins.net->to(ctx().device());
    twins.train(own, plain);
    twins.expect_same_weights(1e-8);

    layer.flattens_in_forward = true;
    twins.zero_grad();
    const auto all = twins.batch(14);
    for (const int half : {0, 1}) twins.replicated_backward(all.chunk(2)[half], half == 1);
    mean_loss(twins.alone->forward(all)).backward();
    twins.expect_same_gradients(1e-8);
  }
}

}  // namespace
