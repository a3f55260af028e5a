// Learns to balance a pole, by policy gradients. There is no dataset: each rank plays its own
// games, which last as long as they last, and the ranks' gradients are weighted by their numbers of
// moves.

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <iostream>
#include <vector>

#include "cart_pole.h"

namespace {

constexpr std::int64_t kMostUpdates = 300;
constexpr int kGamesAnUpdate = 8;  // Over all ranks.
constexpr std::size_t kLongestGame = 300;
constexpr double kGoal = 280;
constexpr double kDiscount = 0.98;

struct Moves {
  std::vector<torch::Tensor> observations;
  std::vector<std::int64_t> actions;
  std::vector<float> returns;
};

void play_game(torch::nn::Sequential& policy, torch::Device device, Moves& moves) {
  const torch::NoGradGuard no_grad;
  std::size_t length = 0;
  for (CartPole cart; cart.is_up() && length < kLongestGame; ++length) {
    moves.observations.push_back(cart.observe());
    const auto odds = policy->forward(moves.observations.back().to(device)).softmax(0);
    moves.actions.push_back(odds.multinomial(1).item<std::int64_t>());
    cart.push(moves.actions.back() == 1);
  }
  // Each move earns 1, and later ones count for less.
  for (; length > 0; --length) {
    moves.returns.push_back(
        static_cast<float>((1 - std::pow(kDiscount, length)) / (1 - kDiscount)));
  }
}

// The mean over this rank's moves. They are judged against the mean return of all ranks' moves.
torch::Tensor policy_loss(ddplaunch::Context& ctx, torch::nn::Sequential& policy,
                          const Moves& moves) {
  const auto returns = torch::tensor(moves.returns);
  const double baseline =
      ctx.mean(returns.mean().item<double>(), static_cast<double>(returns.numel()));
  if (moves.actions.empty()) return torch::zeros({});  // There are more ranks than games.
  const auto scores = policy->forward(torch::stack(moves.observations).to(ctx.device()));
  const auto surprise = torch::cross_entropy_loss(
      scores, torch::tensor(moves.actions).to(ctx.device()), {}, at::Reduction::None);
  return (surprise * (returns - baseline).to(ctx.device())).mean();
}

int train(ddplaunch::Context& ctx) {
  ctx.seed(0);  // Each rank has a stream of its own, and so plays other games.
  torch::nn::Sequential policy;
  policy->push_back(torch::nn::Linear(4, 32));
  policy->push_back(torch::nn::Tanh());
  policy->push_back(torch::nn::Linear(32, 2));
  ctx.replicate(policy);
  ddplaunch::Adam optimizer(policy->parameters(), torch::optim::AdamOptions(1e-2));

  ctx.expect_steps(kMostUpdates);
  double game_length = 0;  // The same on all ranks, so they leave the loop together.
  while (ctx.steps() < kMostUpdates && game_length < kGoal) {
    Moves moves;
    for (int game = ctx.rank(); game < kGamesAnUpdate; game += ctx.world_size()) {
      play_game(policy, ctx.device(), moves);
    }
    const std::int64_t count = std::ssize(moves.actions);
    optimizer.zero_grad();
    ctx.backward(policy_loss(ctx, policy, moves), {.weight = count});
    optimizer.step();

    game_length = static_cast<double>(ctx.sum(count)) / kGamesAnUpdate;
    ctx.log("game length", game_length);
    ctx.step();
  }
  if (ctx.is_main()) std::cout << "moves a game: " << game_length << '\n';
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
