// Random models in random training loops, each compared with one process. The seeds are fixed.
// RANDOM_LOOPS=N in the environment runs N of them.

#include <random>
#include <set>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"

namespace {

using torch::Tensor;
constexpr std::int64_t kRandomWidth = 6;

// Draws the same on all ranks.
class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int up_to(int most) { return static_cast<int>(random_() % (most + 1)); }
  bool one_in(int times) { return up_to(times - 1) == 0; }

 private:
  std::mt19937 random_;
};

struct LayerChoices {
  explicit LayerChoices(Dice& dice)
      : has_norm(dice.one_in(3)),
        has_odd_strides(dice.one_in(3)),
        is_frozen(dice.one_in(5)),
        has_hook(dice.one_in(4)),
        recomputes(dice.one_in(4)),
        is_tied(dice.one_in(4)),
        may_be_sharded(!is_tied && !dice.one_in(4)) {}

  bool has_norm, has_odd_strides, is_frozen, has_hook, recomputes, is_tied, may_be_sharded;
};

struct RandomLayerImpl : torch::nn::Module {
  RandomLayerImpl(const LayerChoices& its_choices, const torch::nn::Linear& tied, bool plain)
      : choices(its_choices), is_plain(plain) {
    linear = register_module(
        "linear", choices.is_tied ? tied : torch::nn::Linear(kRandomWidth, kRandomWidth));
    const Tensor values = torch::rand({kRandomWidth, 1}) + 0.5;
    gain = register_parameter(
        "gain", choices.has_odd_strides ? values.as_strided({1, kRandomWidth}, {9, 1}) : values.t(),
        !choices.is_frozen);
    if (!choices.has_norm) return;
    norm = plain ? torch::nn::AnyModule(torch::nn::BatchNorm1d(3))
                 : torch::nn::AnyModule(ddplaunch::SyncBatchNorm(ctx(), 3));
    register_module("norm", norm.ptr());
  }

  Tensor forward(const Tensor& x) {
    const auto run = [this](const Tensor& input) {
      Tensor y = linear(input);
      if (choices.has_hook) y.register_hook([](const Tensor& gradient) { return gradient * 0.5; });
      if (choices.has_norm) y = norm.forward(y.unflatten(1, {3, 2})).flatten(1);
      return input + gain * y.tanh();
    };
    return choices.recomputes && !is_plain ? ddplaunch::recompute(run, x) : run(x);
  }

  LayerChoices choices;
  bool is_plain;
  torch::nn::Linear linear{nullptr};
  torch::nn::AnyModule norm;
  Tensor gain;
};
TORCH_MODULE(RandomLayer);

struct LoopChoices {
  explicit LoopChoices(Dice& dice)
      : samples(3 + dice.up_to(20)),
        batch_size(ctx().world_size() + dice.up_to(6)),
        batches_in_a_step(1 + dice.up_to(2)),
        optimizer(dice.up_to(2)),
        recomputed_layers(dice.up_to(3)),
        has_dummies(dice.one_in(2)),
        skips_layers(dice.one_in(3)),
        has_class_weights(dice.one_in(3)),
        has_global_term(dice.one_in(3)),
        has_scaler(dice.one_in(3)),
        clips(dice.one_in(3)),
        stays_on_device(dice.one_in(2)),
        is_static(!skips_layers && dice.one_in(2)),
        bucket_bytes(dice.one_in(2) ? 100 : 1 << 20) {
    for (int count = 1 + dice.up_to(3); count > 0; --count) layers.emplace_back(dice);
  }

  int samples, batch_size, batches_in_a_step, optimizer, recomputed_layers;
  bool has_dummies, skips_layers, has_class_weights, has_global_term, has_scaler, clips;
  bool stays_on_device, is_static;
  std::size_t bucket_bytes;
  std::vector<LayerChoices> layers;
};

// One trainer, from its start or from a resume. With no mode, it plays the one process.
struct RandomTrainer {
  RandomTrainer(const LoopChoices& its_choices, std::optional<Mode> mode)
      : choices(its_choices), is_plain(!mode) {
    const torch::nn::Linear first(kRandomWidth, kRandomWidth);
    net->push_back(first);
    for (const LayerChoices& layer : choices.layers) {
      add_block(net, layer.may_be_sharded ? mode.value_or(Mode::kWhole) : Mode::kWhole,
                RandomLayer(layer, first, is_plain));
    }
    net->to(torch::kDouble);
    std::vector<Tensor> weights = net->parameters();
    if (mode) {
      ctx().replicate(net, {.find_unused = choices.skips_layers,
                            .bucket_bytes = choices.bucket_bytes,
                            .split = split_for(*mode),
                            .static_graph = choices.is_static});
    } else {  // As in Python, a tied weight is listed once.
      net->to(ctx().device());
      std::erase_if(weights, [seen = std::set<const void*>()](const Tensor& weight) mutable {
        return !seen.insert(weight.unsafeGetTensorImpl()).second;
      });
    }
    optimizer = is_plain ? make_optimizer<torch::optim::SGD, torch::optim::AdamW>(weights)
                         : make_optimizer<ddplaunch::SGD, ddplaunch::AdamW>(weights);
  }

  template <class Sgd, class AdamW>
  std::unique_ptr<torch::optim::Optimizer> make_optimizer(
      const std::vector<Tensor>& weights) const {
    // A large epsilon, or Adam would blow up the rounding of a gradient that should be 0.
    if (choices.optimizer == 0) {
      return std::make_unique<AdamW>(weights, torch::optim::AdamWOptions(0.02).eps(1e-3));
    }
    return std::make_unique<Sgd>(
        weights, torch::optim::SGDOptions(0.05).momentum(0.8).weight_decay(0.1).nesterov(
                     choices.optimizer == 1));
  }

  Tensor layers(Tensor x, int first, int end, int skipped) {
    for (int index = first; index < end; ++index) {
      if (index != skipped) x = net->begin()[index].forward(x);
    }
    return x;
  }

  // `counted` is how many of the samples are real. Returns the loss and its weight.
  std::pair<Tensor, double> loss(const Tensor& x, const Tensor& weights, std::int64_t counted,
                                 int skipped) {
    const auto size = static_cast<int>(net->size());
    const int cut = std::min(size, 1 + choices.recomputed_layers);
    const auto middle = [this, cut, skipped](const Tensor& y) {
      return layers(y, 1, cut, skipped);
    };
    Tensor y = layers(x, 0, 1, skipped);
    y = layers(is_plain ? middle(y) : ddplaunch::recompute(middle, y), cut, size, skipped);
    Tensor mean = ((y - x.flip(1)).square().mean(1) * weights).sum() / weights.sum();
    if (choices.has_global_term) {
      const Tensor own = y.narrow(0, 0, counted).sin().sum();
      mean = mean + (is_plain ? own : ctx().all_reduce_with_grad(own)).cos() / 10;
    }
    return {mean, weights.narrow(0, 0, counted).sum().item<double>()};
  }

  const LoopChoices& choices;
  bool is_plain;
  torch::nn::Sequential net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

class RandomLoop {
 public:
  explicit RandomLoop(int seed) : dice_(seed) {}

  // Each part of the run is a new trainer in a mode of its own, which resumes from the last part.
  void run() {
    for (int part = 0; part < 2; ++part) {
      RandomTrainer own(choices_, static_cast<Mode>(dice_.up_to(3)));
      auto loader = ctx().loader(data_, torch::arange(choices_.samples),
                                 {.global_batch_size = choices_.batch_size,
                                  .shuffle = true,
                                  .workers = dice_.up_to(1),
                                  .dummy_batches = choices_.has_dummies});
      auto checkpoints = ctx().checkpoints(dir_.path());
      checkpoints.track("net", own.net).track("optimizer", *own.optimizer).track("loader", loader);
      if (!checkpoints.restore()) copy_first_weights(own);
      for (int steps = 1 + dice_.up_to(2); steps > 0;) train(own, loader, checkpoints, steps);
      checkpoints.wait();
      expect_same_state(own);
    }
  }

 private:
  void copy_first_weights(const RandomTrainer& own) const {
    const auto plain = plain_.net->parameters();
    const auto full = join_each(own.net->parameters(), plain);
    for (std::size_t index = 0; index < plain.size(); ++index) {
      plain[index].detach().copy_(full[index].whole);
    }
  }

  // One pass. A step ends after its last batch, which may be in the next pass.
  void train(RandomTrainer& own, ddplaunch::Loader<torch::data::Example<>>& loader,
             ddplaunch::Checkpoints& checkpoints, int& steps) {
    for (auto& batch : loader) {
      const bool sync = std::ssize(plain_losses_) + 1 == choices_.batches_in_a_step;
      const int skipped = choices_.skips_layers ? 1 + dice_.up_to(3) : -1;
      const auto [loss, weight] = own.loss(batch.data, weights_.index_select(0, batch.target),
                                           loader.slice_size(), skipped);
      ddplaunch::BackwardOptions options{.weight = weight, .sync = sync};
      if (choices_.stays_on_device && weight > 0) options.weight = data_.new_full({}, weight);
      choices_.has_scaler ? scaler_.backward(loss, options) : ctx().backward(loss, options);

      const Tensor all =
          torch::cat(ctx().all_gather(batch.target.narrow(0, 0, loader.slice_size())));
      plain_losses_.push_back(plain_.loss(data_.index_select(0, all), weights_.index_select(0, all),
                                          all.size(0), skipped));
      if (!sync) continue;
      step(own);
      if (--steps > 0) continue;
      checkpoints.save();
      return;
    }
  }

  void step(const RandomTrainer& own) {
    double total = 0;
    for (const auto& [loss, weight] : plain_losses_) total += weight;
    for (const auto& [loss, weight] : std::exchange(plain_losses_, {})) {
      (loss * weight / total).backward();
    }
    if (choices_.clips) {
      EXPECT_NEAR(
          ctx().clip_grad_norm(own.net->parameters(), 0.5),
          torch::nn::utils::clip_grad_norm_(plain_.optimizer->param_groups()[0].params(), 0.5),
          1e-8);
    }
    const bool frees = dice_.one_in(2);
    for (auto* optimizer : {own.optimizer.get(), plain_.optimizer.get()}) {
      if (choices_.stays_on_device && choices_.has_scaler && optimizer == own.optimizer.get()) {
        scaler_.clip_and_step(*optimizer);
      } else {
        optimizer->step();
      }
      optimizer->zero_grad(/*set_to_none=*/frees || choices_.skips_layers);
    }
    ctx().step();
  }

  void expect_same_state(const RandomTrainer& own) const {
    const auto expected = plain_.net->named_parameters();
    const auto full = join_each(own.net->parameters(), expected.values());
    for (std::size_t index = 0; index < full.size(); ++index) {
      EXPECT_TRUE(near(full[index].whole, *expected[index], 1e-7)) << expected[index].key();
      EXPECT_TRUE(full[index].has_same_bits_on_all_ranks) << expected[index].key();
    }
    for (const auto& buffer : plain_.net->named_buffers()) {
      EXPECT_TRUE(near(own.net->named_buffers()[buffer.key()], *buffer, 1e-7)) << buffer.key();
    }
  }

  Dice dice_;
  const LoopChoices choices_{dice_};
  const SharedDir dir_;
  const Tensor data_ = shared_randn({choices_.samples, kRandomWidth}).to(torch::kDouble);
  const Tensor weights_ = choices_.has_class_weights ? data_.select(1, 0).abs() + 0.01
                                                     : torch::ones_like(data_.select(1, 0));
  RandomTrainer plain_{choices_, std::nullopt};
  std::vector<std::pair<Tensor, double>> plain_losses_;
  ddplaunch::LossScaler scaler_ = ctx().loss_scaler();
};

TEST(RandomLoops, EachGivesTheResultOfOneProcess) {
  const char* asked = std::getenv("RANDOM_LOOPS");
  const int loops = asked != nullptr ? std::stoi(asked) : 25;
  for (int seed = 1000 * ctx().world_size(); seed < 1000 * ctx().world_size() + loops; ++seed) {
    SCOPED_TRACE(seed);
    ctx().seed(seed);
    RandomLoop(seed).run();
    if (ctx().any(HasFailure())) break;
  }
}

}  // namespace
