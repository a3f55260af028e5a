// A trainer that was written against ddplaunch 0.3, and that uses every public name of it.
// It must compile and pass in every later release, so never change it. Add another file instead.
//
// Its one argument is an empty folder. Rank 0 prints the bits of each mode's losses and weights.

#include <ddplaunch/ddplaunch.h>
#include <torch/script.h>
#include <torch/torch.h>

#include <bit>
#include <cstdio>
#include <filesystem>
#include <source_location>

namespace {

namespace nn = torch::nn;
using ddplaunch::Context;
using std::filesystem::path;

static_assert(std::tuple(DDPLAUNCH_VERSION_MAJOR, DDPLAUNCH_VERSION_MINOR,
                         DDPLAUNCH_VERSION_PATCH) >= std::tuple(0, 3, 0));

void require(bool holds, std::source_location place = std::source_location::current()) {
  if (!holds) throw ddplaunch::PermanentFailure(c10::str("line ", place.line(), " has failed"));
}

// Random generators and matrix products round differently on each processor, so the training below
// has neither.
torch::Tensor pattern(torch::IntArrayRef shape, double scale) {
  const auto index = torch::arange(c10::multiply_integers(shape));
  return (((index * index * 7 + index * 37) % 211 - 105).to(torch::kFloat) * scale).view(shape);
}

struct DenseImpl : nn::Module {
  DenseImpl(std::int64_t inputs, std::int64_t outputs)
      : weight(register_parameter("weight", pattern({inputs, outputs}, 7e-4).t())),
        bias(register_parameter("bias", pattern({outputs}, 1e-3))) {}

  // NOLINTNEXTLINE(*-const): Sequential takes no const forward.
  torch::Tensor forward(const torch::Tensor& x) {
    const auto y = (x.unsqueeze(1) * weight).sum(2) + bias;
    return y / (1 + y.abs());
  }

  torch::Tensor weight;  // Not in row-major order, which changes its place in a bucket.
  torch::Tensor bias;
};
TORCH_MODULE(Dense);

struct Mode {
  const char* name;
  ddplaunch::Split split;
  bool is_sharded;
};

enum class Variant : std::uint8_t { kPlain, kAccumulate, kBfloat16, kScaler, kBatchNorm, kUnused };
constexpr std::array kVariantNames{"plain", "accumulate", "bfloat16", "scaler", "norm", "unused"};

nn::Sequential make_net(Context& ctx, const Mode& mode, Variant variant) {
  nn::Sequential net(Dense(5, 601));
  if (variant == Variant::kBatchNorm) net->push_back(ddplaunch::SyncBatchNorm(ctx, 601));
  const Dense large(601, 463);  // Over 1 MiB, which is the size of the first bucket.
  mode.is_sharded ? net->push_back(ddplaunch::Sharded(ctx, large)) : net->push_back(large);
  net->push_back(Dense(463, 7));
  if (variant == Variant::kUnused) net->register_parameter("unused", torch::ones(3));
  return net;
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const nn::Sequential& net,
                                                        Variant variant) {
  if (variant == Variant::kAccumulate) {
    return std::make_unique<ddplaunch::SGD>(net->parameters(),
                                            torch::optim::SGDOptions(0.1).momentum(0.9));
  }
  if (variant == Variant::kScaler) return std::make_unique<ddplaunch::Adam>(net->parameters());
  return std::make_unique<ddplaunch::AdamW>(net->parameters());
}

std::int64_t checksum_of(const nn::Sequential& net) {
  std::int64_t sum = 0;
  for (const auto& weight : net->parameters()) {
    sum += weight.detach().cpu().contiguous().view(torch::kInt).sum().item<std::int64_t>();
  }
  return sum;
}

// Two epochs. The last batch of each has two samples, so a third rank gets an empty slice.
void print_bits(Context& ctx, const Mode& mode, Variant variant) {
  auto loader = ctx.loader(pattern({16, 5}, 1e-2), pattern({16, 7}, 5e-3),
                           {.global_batch_size = 7, .shuffle = true, .seed = 3});
  nn::Sequential net = make_net(ctx, mode, variant);
  ddplaunch::ReplicaOptions options{.find_unused = variant == Variant::kUnused,
                                    .split = mode.split,
                                    .exchange_bfloat16 = variant == Variant::kBfloat16};
  if (variant == Variant::kAccumulate) options.bucket_bytes = 8 << 10;
  ctx.replicate(net, options);
  const auto optimizer = make_optimizer(net, variant);
  ddplaunch::LossScaler scaler = ctx.loss_scaler({.initial_scale = 1000, .growth_steps = 2});

  std::vector<std::uint32_t> losses;
  for ([[maybe_unused]] const std::int64_t epoch : loader.epochs(2)) {
    for (auto& batch : loader) {
      const auto loss_at = [&](double factor) {
        return (net->forward(batch.data * factor) - batch.target).square().mean();
      };
      const std::int64_t samples = batch.data.size(0);
      optimizer->zero_grad();
      if (variant == Variant::kAccumulate) {
        ctx.backward(loss_at(0.5), {.weight = 2 * samples, .sync = false});
      }
      const auto loss = loss_at(1);
      if (variant == Variant::kScaler) {
        scaler.backward(loss, {.weight = samples});
        require(scaler.step(*optimizer));
      } else {
        ctx.backward(loss, {.weight = samples});
        if (variant == Variant::kAccumulate) ctx.clip_grad_norm(net->parameters(), 0.1);
        optimizer->step();
      }
      losses.push_back(std::bit_cast<std::uint32_t>(loss.item<float>()));
      ctx.step();
    }
  }
  require(scaler.scale() == (variant == Variant::kScaler ? 8000 : 1000));
  const std::int64_t weights = ctx.sum(checksum_of(net));
  if (!ctx.is_main()) return;
  std::printf("%-9s %-10s", mode.name, kVariantNames.at(static_cast<std::size_t>(variant)));
  for (const std::uint32_t bits : losses) std::printf(" %08x", bits);
  std::printf("  %08x\n", static_cast<std::uint32_t>(weights));
}

void use_collectives(Context& ctx) {
  const int ranks = ctx.world_size();
  require(ctx.local_rank() == ctx.rank() && ctx.is_main() == (ctx.rank() == 0));
  require(ctx.argc() == 2 && ctx.args().at(0) == ctx.argv()[1]);
  const auto reduced = [&](ddplaunch::Op op) {
    const auto value = torch::full({}, 2.0 * ctx.rank(), ctx.device());
    ctx.all_reduce(value, op);
    return value.item<int>();
  };
  require(reduced(ddplaunch::Op::kSum) == ranks * (ranks - 1));
  require(reduced(ddplaunch::Op::kMean) == ranks - 1);
  require(reduced(ddplaunch::Op::kMin) == 0 && reduced(ddplaunch::Op::kMax) == 2 * (ranks - 1));
  const auto rank = torch::full({}, ctx.rank());
  require(ctx.all_gather(rank).back().item<int>() == ranks - 1);
  ctx.broadcast(rank, ranks - 1);
  require(rank.item<int>() == ranks - 1);
  require(ctx.sum(1) == ranks && ctx.sum(0.5) == ranks / 2.0 && ctx.mean(3.0, 2) == 3);
  require(ctx.any(ctx.is_main()));
  ctx.barrier();

  ctx.seed(1);
  const auto shared = torch::randint(1 << 20, {}, ctx.shared_generator()).item<std::int64_t>();
  require(ctx.sum(shared) == shared * ranks);
  require(ctx.sum(ctx.scatter(torch::ones({2, 7}), 1).size(1)) == 7);
  ctx.expect_steps(1000);
  ctx.heartbeat();
}

void use_replicas(Context& ctx) {
  nn::Linear by_reference(2, 2);
  by_reference->to(ctx.device());
  const auto by_pointer = std::make_shared<nn::LinearImpl>(2, 1);
  ddplaunch::Replica& first = ctx.replicate(
      *by_reference, {.move = false, .buffers = ddplaunch::Buffers::kLocal, .check_drift = false});
  ctx.replicate(by_pointer, {.buffers = ddplaunch::Buffers::kRank0});
  const auto input = torch::ones({1, 2}, ctx.device());
  const auto loss = by_pointer->forward(by_reference(input)).sum();
  const ddplaunch::BackwardOptions only_first{.only = {first}, .retain_graph = true};
  ctx.backward(loss, only_first);
  require(by_reference->bias.grad().defined() && !by_pointer->bias.grad().defined());
  ctx.backward(loss);
  require(by_pointer->bias.grad().allclose(torch::ones({1}, ctx.device())));
  ctx.log("loss", loss);
  ctx.log("rate", 0.5);

  torch::jit::Module script("Script");
  script.register_parameter("weight", torch::full({1}, 1.0 * ctx.rank()), /*is_buffer=*/false);
  ctx.replicate(script);
  require(script.attr("weight").toTensor().item<int>() == 0);

  ddplaunch::Sharded<nn::Linear> block = nullptr;
  block = ddplaunch::Sharded(ctx, nn::Linear(2, 3));
  ctx.replicate(block);
  const torch::NoGradGuard no_grad;
  require(block(input).equal(block->forward(input)));
  const ddplaunch::SyncBatchNormImpl norm(ctx, nn::BatchNormOptions(2));
  require(norm.running_mean.numel() == 2);
  if (!ctx.device().is_cpu()) return;
  const ddplaunch::Autocast autocast = ctx.autocast(torch::kBFloat16);
  require(by_reference(input).scalar_type() == torch::kBFloat16);
}

void use_checkpoints(Context& ctx, const path& folder) {
  nn::Linear net(2, 2);
  ctx.replicate(net);
  ddplaunch::AdamW optimizer(net->parameters());
  const ddplaunch::LoaderOptions batches{.global_batch_size = 4, .drop_last = true, .workers = 1};
  ddplaunch::Loader<torch::data::TensorExample> loader =
      ctx.loader(torch::data::datasets::TensorDataset(torch::ones({9, 2})), batches);
  require(loader.size() == 2 && loader.begin() != loader.end());
  auto scaler = ctx.loss_scaler(ddplaunch::LossScalerOptions());
  auto tensor = torch::ones(2);
  int own = ctx.rank();
  double number = 0.5;
  std::string text = "saved";
  std::string loaded;
  const ddplaunch::Checkpoints::Save save = [] { return "x"; };
  const ddplaunch::Checkpoints::Load load = [&](const std::string& bytes) { loaded += bytes; };
  const ddplaunch::CheckpointOptions options{
      .every_steps = 1000, .interval = std::chrono::hours(1), .keep = 2, .read_only = false};
  ddplaunch::Checkpoints checkpoints = ctx.checkpoints(folder / "checkpoints", options);
  checkpoints.track("net", net).track("optimizer", optimizer).track("loader", loader);
  checkpoints.track("scaler", scaler).track("tensor", tensor).track("number", number);
  checkpoints.track("text", text).track("bytes", save, load);
  checkpoints.track_per_rank("own", own).track_per_rank("own bytes", save, load);

  require(!checkpoints.restore() && !checkpoints.restore_best());
  const std::int64_t saved_step = ctx.steps();
  checkpoints.save();
  checkpoints.wait();
  require(checkpoints.save_if_best(1, ddplaunch::Best::kMax) && checkpoints.restore_best());
  std::tie(own, number, text) = std::tuple(-1, -1, "changed");
  try {
    ctx.step();
  } catch (const ddplaunch::Stopped&) {
    require(false);
  }
  require(checkpoints.restore() && ctx.steps() == saved_step);
  require(own == ctx.rank() && number == 0.5 && text == "saved" && loaded == "xx");
  require(
      ctx.checkpoints(folder / "least").track("net", net).save_if_best(1, ddplaunch::Best::kMin));

  const path file = folder / c10::str(ctx.rank(), ".safetensors");
  ddplaunch::export_weights(nn::Sequential(net), file);
  const nn::Linear copy(nn::LinearOptions(2, 2).bias(false));
  const ddplaunch::WeightsOptions in_part{.strict = false, .prefix = "0."};
  const ddplaunch::WeightsReport report = ddplaunch::load_weights(copy, file, in_part);
  require(report.missing.empty() && report.unexpected == std::vector<std::string>{"0.bias"});
  require(copy->weight.equal(net->weight.cpu()));
}

int train(Context& ctx) {
  for (const Mode& mode :
       {Mode{"ddp", ddplaunch::Split::kNone, false}, Mode{"zero", ddplaunch::Split::kState, false},
        Mode{"fsdp", ddplaunch::Split::kNone, true},
        Mode{"zero+fsdp", ddplaunch::Split::kState, true}}) {
    for (std::size_t variant = 0; variant < kVariantNames.size(); ++variant) {
      print_bits(ctx, mode, static_cast<Variant>(variant));
    }
  }
  use_collectives(ctx);
  use_replicas(ctx);
  use_checkpoints(ctx, ctx.args().at(0));
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
