// Split state and sharded blocks, against one process with the whole batch.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/support/error_from.h"

namespace {

using testing::HasSubstr;

class Modes : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, Modes, testing::Values(Mode::kSplit, Mode::kSharded, Mode::kBoth),
                         name_of_mode);

TEST_P(Modes, EvenUnevenAndEmptySlices) {
  ModeTwins(GetParam()).expect_to_follow();
  ModeTwins(GetParam(), three_blocks, {.bucket_bytes = 1}).expect_to_follow();
  ModeTwins(GetParam(), three_blocks, {}, torch::kFloat).expect_to_follow(1e-5);
}

TEST_P(Modes, WeightsThatTakeManyRoundsOfSharedMemory) {
  const auto build = [](Mode mode) {
    torch::nn::Sequential net(torch::nn::Linear(5, 331));
    add_block(net, mode, torch::nn::Linear(331, 337));
    return net;
  };
  ModeTwins(GetParam(), build).expect_to_follow();
}

// At 3 ranks, the shards of the large weight end one value after a chunk, or one value before.
TEST_P(Modes, AnUpdateOfSeveralChunks) {
  ModeTwins twins(GetParam(), [](Mode) {
    return torch::nn::Sequential(torch::nn::Linear(5, 11), torch::nn::Linear(11, 35747));
  });
  const auto options = torch::optim::AdamWOptions(1e-2).amsgrad(true).eps(1e-4);
  ddplaunch::AdamW own(twins.net->parameters(), options);
  torch::optim::AdamW plain(twins.alone->parameters(), options);
  twins.train(own, plain, 2);
  twins.expect_same_weights(1e-8);
}

TEST_P(Modes, EachOptimizerWithItsOptions) {
  namespace optim = torch::optim;
  const auto expect_to_match = [&]<class Own, class Stock>(const auto& options) {
    ModeTwins twins(GetParam());
    Own own(twins.net->parameters(), options);
    Stock stock(twins.alone->parameters(), options);
    twins.train(own, stock);
    twins.expect_same_weights(1e-7);
  };
  expect_to_match.operator()<ddplaunch::AdamW, optim::AdamW>(optim::AdamWOptions(0.01));
  expect_to_match.operator()<ddplaunch::Adam, optim::Adam>(
      optim::AdamOptions(0.01).amsgrad(true).weight_decay(0.1));
  expect_to_match.operator()<ddplaunch::SGD, optim::SGD>(
      optim::SGDOptions(0.01).momentum(0.9).nesterov(true).weight_decay(0.1));
}

TEST_P(Modes, TheOptimizersStateIsOneRanksShare) {
  const auto build = [](Mode mode) {
    torch::nn::Sequential net;
    add_block(net, mode, torch::nn::Linear(5, 101));
    add_block(net, mode, torch::nn::Linear(101, 1));  // One row, which is cut too.
    return net;
  };
  ModeTwins twins(GetParam(), build);
  ddplaunch::AdamW optimizer(twins.net->parameters());
  twins.backward(9);
  optimizer.step();
  double bytes = 0;
  for (const auto& [address, state] : optimizer.state()) {
    const auto& moments = static_cast<const torch::optim::AdamWParamState&>(*state);
    bytes += static_cast<double>(moments.exp_avg().storage().nbytes() +
                                 moments.exp_avg_sq().storage().nbytes());
  }
  const double whole = 2 * 8 * (5 * 101 + 101 + 101 + 1);
  EXPECT_NEAR(bytes * shard_ranks() / whole, 1, 0.05);
}

TEST_P(Modes, GroupsAndASchedule) {
  ModeTwins twins(GetParam());
  const auto groups_of = [](const torch::nn::Sequential& net) {
    const auto all = net->parameters();
    std::vector<torch::optim::OptimizerParamGroup> groups;
    groups.emplace_back(std::vector(all.begin() + 5, all.end()));
    groups.emplace_back(std::vector(all.begin(), all.begin() + 5),
                        std::make_unique<torch::optim::AdamWOptions>(
                            torch::optim::AdamWOptions(0.03).weight_decay(0.5)));
    return groups;
  };
  ddplaunch::AdamW own(groups_of(twins.net), torch::optim::AdamWOptions(0.01));
  torch::optim::AdamW stock(groups_of(twins.alone), torch::optim::AdamWOptions(0.01));
  torch::optim::StepLR own_schedule(own, 1, 0.5);
  torch::optim::StepLR stock_schedule(stock, 1, 0.5);
  for (int epoch = 0; epoch < 3; ++epoch) {
    twins.train(own, stock, 2);
    own_schedule.step();
    stock_schedule.step();
  }
  twins.expect_same_weights(1e-7);
}

TEST_P(Modes, AccumulationAddsToWhatIsThere) {
  ModeTwins twins(GetParam());
  for (const auto& sizes : std::vector<std::vector<std::int64_t>>{{7, 3, 5}, {1, 8}, {9, 1}, {4}}) {
    std::vector<torch::Tensor> batches;
    for (const std::int64_t rows : sizes) {
      batches.push_back(twins.batch(rows));
      twins.replicated_backward(batches.back(), /*sync=*/batches.size() == sizes.size());
    }
    mean_loss(twins.alone->forward(torch::cat(batches))).backward();
    twins.expect_same_gradients();
  }
}

TEST_P(Modes, ZeroGradDiscardsWhatWasAccumulatedAndAStepOnItThrows) {
  ModeTwins twins(GetParam());
  for (const bool set_to_none : {true, false}) {
    twins.backward(6);
    twins.replicated_backward(twins.batch(8), /*sync=*/false);
    EXPECT_THAT(error_from([&] { ddplaunch::SGD(twins.net->parameters(), 1).step(); }),
                HasSubstr("never reduced"));
    twins.zero_grad(set_to_none);
    twins.backward(5);
    twins.expect_same_gradients();
  }
}

TEST_P(Modes, NoRankHasASample) {
  ModeTwins twins(GetParam());
  twins.replicated_backward(twins.batch(0), /*sync=*/false);
  twins.replicated_backward(twins.batch(0));
  EXPECT_EQ(ctx().clip_grad_norm(twins.net->parameters(), 1), 0);
  twins.expect_to_follow();
}

TEST_P(Modes, FreezingAndThawing) {
  ModeTwins twins(GetParam());
  for (const std::string frozen : {"2.", "1.up.", "0.", "none"}) {
    for (const auto& net : {twins.net, twins.alone}) {
      for (const auto& parameter : net->named_parameters()) {
        parameter->requires_grad_(!parameter.key().starts_with(frozen));
      }
    }
    twins.expect_to_follow();
  }
}

TEST_P(Modes, ClippingTakesTheNormOfTheWhole) {
  ModeTwins twins(GetParam());
  for (const double max : {0.01, 100.0}) {
    twins.zero_grad();
    twins.backward(7);
    EXPECT_NEAR(ctx().clip_grad_norm(twins.net->parameters(), max),
                torch::nn::utils::clip_grad_norm_(twins.alone->parameters(), max), 1e-9);
    twins.expect_same_gradients(1e-8);
  }
}

TEST_P(Modes, LibTorchsClippingIsRightOrAnError) {
  ModeTwins twins(GetParam());
  twins.backward(7);
  EXPECT_THAT(
      error_from([&] { torch::nn::utils::clip_grad_norm_(twins.net->parameters(), 1); }),
      testing::AllOf(HasSubstr("the gradient of parameter '"), HasSubstr("ctx.clip_grad_norm")));
  torch::nn::utils::clip_grad_value_(twins.net->parameters(), 0.01);
  torch::nn::utils::clip_grad_value_(twins.alone->parameters(), 0.01);
  twins.expect_same_gradients();
}

TEST_P(Modes, StockOptimizersAreRightOrAnError) {
  namespace optim = torch::optim;
  const auto try_out = [&]<class Stock>(const auto& options) {
    ModeTwins twins(GetParam());
    Stock own(twins.net->parameters(), options);
    Stock plain(twins.alone->parameters(), options);
    if (GetParam() == Mode::kSharded) {
      twins.train(own, plain);
      twins.expect_same_weights(1e-8);
    } else {
      EXPECT_THAT(error_from([&] { twins.train(own, plain); }),
                  testing::AllOf(HasSubstr("'0.weight'"), HasSubstr("ddplaunch::AdamW")));
    }
  };
  try_out.operator()<optim::SGD>(optim::SGDOptions(0.1));
  try_out.operator()<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
  try_out.operator()<optim::Adam>(optim::AdamOptions(0.01).weight_decay(0.1));
  try_out.operator()<optim::AdamW>(optim::AdamWOptions(0.01));
  try_out.operator()<optim::RMSprop>(optim::RMSpropOptions(0.01).centered(true));
  try_out.operator()<optim::Adagrad>(optim::AdagradOptions(0.01));

  ModeTwins twins(GetParam());
  twins.backward(7);
  optim::LBFGS needs_dot_products(twins.net->parameters());
  EXPECT_THAT(error_from([&] { needs_dot_products.step([] { return torch::ones({}); }); }),
              HasSubstr("divided among the ranks"));
}

// Rows whose first value is large go through one expert, and none goes through `idle`.
struct RoutedImpl : torch::nn::Module {
  torch::nn::Linear common = register_module("common", torch::nn::Linear(5, 5));
  torch::nn::Linear rare = register_module("rare", torch::nn::Linear(5, 5));
  torch::nn::Linear idle = register_module("idle", torch::nn::Linear(5, 5));

  torch::Tensor forward(const torch::Tensor& x) {
    const auto chosen = x.narrow(1, 0, 1) > 50;
    return chosen.any().item<bool>() ? common(x) + chosen * rare(x) : common(x);
  }
};
TORCH_MODULE(Routed);

TEST_P(Modes, EachRankMayUseOtherParameters) {
  const auto build = [](Mode mode) {
    torch::nn::Sequential net;
    add_block(net, mode, Routed());
    return net;
  };
  ModeTwins twins(GetParam(), build, {.find_unused = true});
  for (const bool any_is_large : {true, false}) {
    twins.zero_grad();
    const auto all = twins.batch(16);
    if (any_is_large) all[0][0] = 60;
    twins.replicated_backward(all.narrow(0, 0, 8), /*sync=*/false);
    twins.replicated_backward(all.narrow(0, 8, 8));
    mean_loss(twins.alone->forward(all)).backward();
    twins.expect_same_gradients();
  }
}

TEST_P(Modes, ALayoutThatIsNotRowMajorAndATiedWeight) {
  const auto build = [](Mode mode) {
    torch::nn::Linear transposed(5, 5);
    transposed->weight.set_data(transposed->weight.t().contiguous().t());
    torch::nn::Sequential net;
    add_block(net, mode, Nested(transposed, torch::nn::Tanh(), transposed));
    return net;
  };
  ModeTwins twins(GetParam(), build);
  ddplaunch::AdamW own(twins.net->parameters(), 0.01);
  const auto twice = twins.alone->parameters();
  torch::optim::AdamW stock(std::vector{twice[0], twice[1]}, 0.01);
  twins.train(own, stock);
  twins.expect_same_weights(1e-7);
}

TEST_P(Modes, OnlyOneOfTwoReplicasLearnsAsInAGan) {
  ModeTwins critic(GetParam());
  ModeTwins maker(GetParam(), [](Mode mode) {
    torch::nn::Sequential net;
    add_block(net, mode, torch::nn::Linear(5, 5));
    return net;
  });
  for (ModeTwins* learner : {&maker, &critic, &maker}) {
    maker.zero_grad();
    critic.zero_grad();
    const auto all = maker.batch(3);
    const auto rows = own_rows(all);
    ctx().backward(mean_loss(critic.net->forward(maker.net->forward(rows))),
                   {.weight = rows.size(0), .only = {*learner->replica}});
    mean_loss(critic.alone->forward(maker.alone->forward(all)))
        .backward({}, false, false, learner->alone->parameters());
    maker.expect_same_gradients();
    critic.expect_same_gradients();
  }
}

}  // namespace
