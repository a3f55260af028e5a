// Graphs that differ from rank to rank, and losses that reach several replicas.

#include "tests/integration/on_every_rank/twins.h"

namespace {

namespace nn = torch::nn;

struct Experts : Layers {
  std::vector<nn::Linear> experts{add(nn::Linear(5, 2)), add(nn::Linear(5, 2)),
                                  add(nn::Linear(5, 2))};
  nn::Embedding never = add(nn::Embedding(nn::EmbeddingOptions(3, 2).sparse(true)));
};

// Runs `loss_of(net, rank, rows)` on each rank's rows, and for all of them on the plain twin.
template <class Loss>
void backward_by_rank(const torch::Tensor& batch, Loss loss_of, const auto& replicated,
                      const auto& alone) {
  const auto slices = batch.tensor_split(ctx().world_size());
  const auto& own = slices.at(ctx().rank());
  ctx().backward(loss_of(replicated, ctx().rank(), own), {.weight = own.size(0)});
  for (int rank = 0; rank < ctx().world_size(); ++rank) {
    (loss_of(alone, rank, slices[rank]) * slices[rank].size(0) / batch.size(0)).backward();
  }
}

TEST(Graphs, EachRankMayUseOtherParameters) {
  Twins<Experts> twins({.find_unused = true});
  for (int step = 0; step < 4; ++step) {
    if (step != 2) twins.zero_grad();
    const auto loss_of = [step](Experts* net, int rank, const torch::Tensor& rows) {
      return mean_loss(net->experts[(rank + step) % 3](rows));
    };
    backward_by_rank(five_wide(10), loss_of, &twins.net, &twins.alone);
    twins.expect_same_gradients();  // Which also says that what nobody used stays undefined.
  }
}

// Autograd gives both offsets, and the layer before them, views of one gradient.
struct Offsets : Layers {
  nn::Linear before = add(nn::Linear(5, 5));
  torch::Tensor first = register_parameter("first", torch::randn(5));
  torch::Tensor second = register_parameter("second", torch::randn(5));

  torch::Tensor forward(const torch::Tensor& x) {
    return (before(x) + first.view({1, 5}) + second.view({1, 5})).tanh();
  }
};

TEST(Graphs, GradientsThatShareMemoryAreEachReducedOnce) {
  Twins<Offsets> twins({.bucket_bytes = 1});
  twins.backward(five_wide(ctx().world_size()));
  twins.expect_same_gradients();
}

TEST(Graphs, AParameterMayBeUsedOnlyInAnEarlierMicroBatch) {
  Twins<Mlp> twins;
  const auto first = five_wide(6);
  const auto second = five_wide(6);
  const std::int64_t weight = own_rows(first).size(0);
  ctx().backward(mean_loss(twins.net.forward(own_rows(first))), {.weight = weight, .sync = false});
  ctx().backward(mean_loss(twins.net.hidden(own_rows(second))), {.weight = weight});
  ((mean_loss(twins.alone.forward(first)) + mean_loss(twins.alone.hidden(second))) / 2).backward();
  twins.expect_same_gradients();
}

// Their buckets are of one size, so a mix-up would raise no error.
TEST(Graphs, ReplicasMayFinishInAnotherOrderOnEachRank) {
  Twins<Mlp> one({.bucket_bytes = 1});
  Twins<Mlp> other({.bucket_bytes = 1});
  const auto loss_of = [](const std::array<Mlp*, 2>& nets, int rank, const torch::Tensor& rows) {
    const auto earlier = mean_loss(nets.at(rank % 2)->forward(rows));
    return earlier + mean_loss(nets.at(1 - rank % 2)->forward(rows));
  };
  for (int step = 0; step < 2; ++step) {
    backward_by_rank(five_wide(9), loss_of, std::array{&one.net, &other.net},
                     std::array{&one.alone, &other.alone});
    one.expect_same_gradients();
    other.expect_same_gradients();
  }
}

TEST(Graphs, OnlySomeRanksMayReachAReplica) {
  Twins<Mlp> always;
  Twins<Mlp> sometimes({.find_unused = true});
  const auto loss_of = [](const std::array<Mlp*, 2>& nets, int rank, const torch::Tensor& rows) {
    return mean_loss(rank == 0 ? nets[0]->forward(rows) + nets[1]->forward(rows)
                               : nets[0]->forward(rows));
  };
  backward_by_rank(five_wide(9), loss_of, std::array{&always.net, &sometimes.net},
                   std::array{&always.alone, &sometimes.alone});
  always.expect_same_gradients();
  sometimes.expect_same_gradients();
}

TEST(Graphs, OnlyLeavesTheOtherReplicaAlone) {
  Twins<Mlp> generator;
  Twins<Mlp> critic;
  const auto judge = [](Mlp& made_by, Mlp& judged_by, const torch::Tensor& noise) {
    return mean_loss(judged_by.forward(torch::constant_pad_nd(made_by.forward(noise), {0, 3})));
  };
  for (const std::int64_t rows : {7, 1, 4}) {
    critic.backward(five_wide(5));
    const auto noise = five_wide(rows);
    ctx().backward(judge(generator.net, critic.net, own_rows(noise)),
                   {.weight = own_rows(noise).size(0), .only = {generator.replica}});
    judge(generator.alone, critic.alone, noise)
        .backward({}, false, false, generator.alone.parameters());
    generator.expect_same_gradients();
    critic.expect_same_gradients();
  }
}

TEST(Graphs, EachReplicaDividesByItsOwnTotalWeight) {
  Twins<Mlp> longer;
  Twins<Mlp> shorter;
  const auto first = five_wide(11);
  const auto second = five_wide(4);
  longer.replicated_backward(first, /*sync=*/false);
  const auto rows = own_rows(second);
  ctx().backward(mean_loss(longer.net.forward(rows)) + mean_loss(shorter.net.forward(rows)),
                 {.weight = rows.size(0)});
  mean_loss(longer.alone.forward(torch::cat({first, second}))).backward();
  mean_loss(shorter.alone.forward(second)).backward();
  longer.expect_same_gradients();
  shorter.expect_same_gradients();
}

TEST(Graphs, AccumulatingInOneReplicaDoesNotHideAnothersGradient) {
  Twins<Mlp> busy;
  Twins<Mlp> idle({.find_unused = true});
  idle.backward(five_wide(5));
  busy.replicated_backward(five_wide(5), /*sync=*/false);
  busy.replicated_backward(five_wide(5));
  idle.expect_same_gradients();
  idle.expect_to_follow(five_wide);
}

}  // namespace
