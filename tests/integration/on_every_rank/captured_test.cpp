// ctx.capture. On GPUs and on the simulated devices, most of these steps are replays.

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using torch::Tensor;

// Has all that a replay must keep right.
struct BusyTrainer {
  BusyTrainer(Mode mode, bool captures) : is_captured(captures) {
    ctx().seed(3);
    net = three_blocks(mode);
    net->push_back(ddplaunch::SyncBatchNorm(ctx(), 2));
    net->push_back(torch::nn::Dropout(0.3));
    ctx().replicate(net, {.bucket_bytes = 400, .split = split_for(mode)});
    optimizer = std::make_unique<ddplaunch::AdamW>(net->parameters(),
                                                   torch::optim::AdamWOptions().eps(1e-3));
  }

  Tensor one_step(const Tensor& x, const Tensor& factor) {
    ++runs_on_the_host;
    optimizer->zero_grad();
    Tensor loss;
    for (const int half : {0, 1}) {
      const Tensor rows = x.tensor_split(2)[half];
      const Tensor counts = rows.select(1, 0).gt(-0.5).to(torch::kFloat);
      const Tensor errors = (net->forward(rows) - 0.5).square().sum(1);
      loss = (errors * counts).sum() / counts.sum().clamp_min(1);
      scaler.backward(loss * factor, {.weight = counts.sum(), .sync = half == 1});
    }
    ctx().log("loss", loss, x.size(0));
    return scaler.clip_and_step(*optimizer, 0.5);
  }

  // The step numbered 8 overflows, and the tenth has a short batch. From step 13 on, one dropout
  // and one parameter stay as they are.
  void train(int first, int end) {
    auto captured =
        ctx().capture([&](const Tensor& x, const Tensor& factor) { return one_step(x, factor); });
    for (int step = first; step < end; ++step) {
      optimizer->param_groups()[0].options().set_lr(1.0 / (16 << (step % 3)));
      net->ptr(6)->train(step < 13);
      net->parameters()[0].requires_grad_(step < 13);
      const Tensor x = own_rows(five_wide(step == 10 ? 5 : 8 * ctx().world_size()));
      const Tensor factor = torch::full({}, step == 8 ? INFINITY : 1.0, ctx().device());
      norms.push_back((is_captured ? captured(x, factor) : one_step(x, factor)).nan_to_num(-1, -1));
      ctx().step();
    }
  }

  std::vector<Tensor> state() const {
    std::vector<Tensor> all = net->buffers();
    for (const Tensor& parameter : net->parameters()) all.push_back(parameter.detach().clone());
    for (Tensor& tensor : all) tensor = tensor.clone();
    return all;
  }

  bool is_captured;
  int runs_on_the_host = 0;
  torch::nn::Sequential net{nullptr};
  std::unique_ptr<ddplaunch::AdamW> optimizer;
  ddplaunch::LossScaler scaler = ctx().loss_scaler({.growth_steps = 4});
  std::vector<Tensor> norms;
};

void expect_all_near(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                     double tolerance) {
  for (std::size_t index = 0; index < expected.size(); ++index) {
    EXPECT_TRUE(near(actual.at(index), expected[index], tolerance)) << index;
  }
}

class Captured : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(, Captured, every_mode(), name_of_mode);

TEST_P(Captured, AStepActsAsItsFunctionDoes) {
  BusyTrainer plain(GetParam(), /*captures=*/false);
  plain.train(0, 22);
  BusyTrainer captured(GetParam(), /*captures=*/true);
  captured.train(0, 22);
  expect_all_near(captured.norms, plain.norms, 1e-4);
  expect_all_near(captured.state(), plain.state(), 1e-5);
  EXPECT_EQ(captured.scaler.scale(), plain.scaler.scale());
  // Twice: three calls to warm up, the capture and two checks. The short batch is the last.
  EXPECT_EQ(captured.runs_on_the_host, ctx().device().is_cpu() ? 22 : 13);
}

TEST_P(Captured, AResumedRunEndsWithTheSameBits) {
  const SharedDir dir;
  BusyTrainer trainer(GetParam(), /*captures=*/true);
  auto checkpoints = ctx().checkpoints(dir.path(), {.every_steps = ctx().steps() + 9, .keep = 9});
  checkpoints.track("net", trainer.net)
      .track("optimizer", *trainer.optimizer)
      .track("scaler", trainer.scaler);
  trainer.train(0, 13);
  const std::vector<Tensor> unbroken = trainer.state();
  checkpoints.restore();
  trainer.train(9, 13);
  expect_all_near(trainer.state(), unbroken, 0);
}

TEST_P(Captured, TheOptimizerMayStayOutsideAndSlicesMayBeUneven) {
  ModeTwins twins(GetParam());
  auto backward = ctx().capture([&](const Tensor& rows) {
    ctx().backward(mean_loss(twins.net->forward(rows)), {.weight = rows.size(0)});
  });
  for (const std::int64_t rows : {7, 7, 7, 7, 7, 7, 1, 8, 7}) {
    twins.zero_grad();
    const Tensor all = twins.batch(rows);
    EXPECT_FALSE(backward(own_rows(all).cpu()).defined());
    mean_loss(twins.alone->forward(all)).backward();
    twins.expect_same_gradients();
  }
}

TEST(CapturedRefusals, NameWhatAGraphWouldFreeze) {
  torch::nn::Linear net(5, 2);
  ctx().replicate(net);
  ddplaunch::SGD own(net->parameters(), 0.1);
  torch::optim::SGD stock(net->parameters(), 0.1);
  const auto refusal_of = [&](const std::function<void(const Tensor&)>& after_backward,
                              int calls = 4) {
    auto step = ctx().capture([&](const Tensor& x) {
      own.zero_grad();
      const Tensor loss = net(x).sum();
      ctx().backward(loss);
      after_backward(loss.detach());
    });
    return error_from([&] {
      for (int call = 0; call < calls; ++call) step(five_wide(3));
    });
  };
  using testing::HasSubstr;
  double number = 0;
  Tensor carried = torch::zeros({1}, ctx().device());
  EXPECT_THAT(refusal_of([](const Tensor& loss) { loss.item<double>(); }), HasSubstr("aten::item"));
  EXPECT_THAT(refusal_of([&](const Tensor& loss) { loss * ++number; }),
              testing::ContainsRegex("aten::mul.*3.* where an earlier step called aten::mul.*2"));
  EXPECT_THAT(refusal_of([&](const Tensor& loss) { carried = carried + loss; }),
              HasSubstr("gets another tensor"));
  EXPECT_THAT(refusal_of([&](const Tensor&) { ctx().log("rate", ++number); }), HasSubstr("'rate'"));
  EXPECT_THAT(refusal_of([&](const Tensor&) { stock.step(); }),
              HasSubstr("without one of ddplaunch's"));
  EXPECT_THAT(refusal_of([&](const Tensor&) {
                own.step();
                own.param_groups()[0].options().set_lr(1 / ++number);
              }),
              HasSubstr("changes a learning rate"));
  EXPECT_THAT(refusal_of([](const Tensor&) { ctx().step(); }),
              HasSubstr("ctx.step works on the host"));
  EXPECT_THAT(refusal_of([](const Tensor&) { ctx().sum(1); }), HasSubstr("ctx.sum"));
  EXPECT_THAT(refusal_of([&](const Tensor&) { ctx().clip_grad_norm(net->parameters(), 1); }),
              HasSubstr("Use ctx.clip_and_step"));
  EXPECT_EQ(refusal_of([&](const Tensor& loss) { carried += loss; }, 8), "(nothing was thrown)");
}

TEST(CapturedRefusals, ANumberThatChangesLaterIsFoundToo) {
  double factor = 1;
  auto step = ctx().capture([&](const Tensor& x) { return x * factor; });
  const Tensor x = five_wide(1);
  for (int call = 0; call < 99; ++call) step(x);
  factor = 2;
  EXPECT_THAT(error_from([&] { step(x); }), testing::HasSubstr("where an earlier step called"));
}

}  // namespace
