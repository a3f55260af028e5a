#pragma once

#include "tests/integration/on_every_rank/twins.h"

enum class Mode : std::uint8_t { kWhole, kSplit, kSharded, kBoth };

inline std::string name_of_mode(const testing::TestParamInfo<Mode>& info) {
  return std::array{"Whole", "Split", "Sharded", "Both"}.at(static_cast<std::size_t>(info.param));
}

inline auto every_mode() {
  return testing::Values(Mode::kWhole, Mode::kSplit, Mode::kSharded, Mode::kBoth);
}

inline bool shards(Mode mode) { return mode == Mode::kSharded || mode == Mode::kBoth; }

inline ddplaunch::Split split_for(Mode mode) {
  return mode == Mode::kSplit || mode == Mode::kBoth ? ddplaunch::Split::kState
                                                     : ddplaunch::Split::kNone;
}

// No size divides by 2, 3 or 4, and `gain` leaves most ranks no value at all.
struct ResidualImpl : torch::nn::Module {
  torch::nn::Linear up = register_module("up", torch::nn::Linear(7, 11));
  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(std::vector{11L}));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(11, 7));
  torch::Tensor gain = register_parameter("gain", torch::rand({}));

  torch::Tensor forward(const torch::Tensor& x) { return x + gain * down(norm(up(x)).tanh()); }
};
TORCH_MODULE(Residual);

// A Sequential can hold another only under a plain forward.
struct NestedImpl : torch::nn::SequentialImpl {
  using SequentialImpl::SequentialImpl;
  torch::Tensor forward(const torch::Tensor& x) { return SequentialImpl::forward(x); }
};
TORCH_MODULE(Nested);

template <class Block>
void add_block(torch::nn::Sequential& net, Mode mode, const Block& block) {
  if (shards(mode)) {
    net->push_back(ddplaunch::Sharded(ctx(), block));
  } else {
    net->push_back(block);
  }
}

// From five_wide, through three blocks, between layers that are never sharded.
inline torch::nn::Sequential three_blocks(Mode mode) {
  torch::nn::Sequential net(torch::nn::Linear(5, 7));
  for (int block = 0; block < 3; ++block) add_block(net, mode, Residual());
  net->push_back(torch::nn::Linear(7, 2));
  return net;
}

struct Joined {
  torch::Tensor whole;  // On the host.
  bool has_same_bits_on_all_ranks;
};

// Collective. The values of parameters or gradients, which may be shards. All go in one gather,
// since each small collective costs milliseconds on crowded cores or on a shared GPU.
inline std::vector<Joined> join_each(const std::vector<torch::Tensor>& own,
                                     const std::vector<torch::Tensor>& like) {
  std::vector<torch::Tensor> bytes;
  std::vector<std::int64_t> lengths;
  std::vector<std::int64_t> is_shard;
  for (std::size_t index = 0; index < own.size(); ++index) {
    bytes.push_back(own[index].detach().clone().cpu().contiguous().flatten().view(torch::kByte));
    lengths.push_back(bytes.back().numel());
    is_shard.push_back(own[index].sizes() != like[index].sizes() ? 1 : 0);
  }
  const auto tables = torch::stack(
      ctx().all_gather(torch::stack({torch::tensor(lengths), torch::tensor(is_shard)})));
  std::vector<std::vector<torch::Tensor>> parts(own.size());
  std::int64_t rank = 0;
  for (const auto& of_rank : ctx().all_gather(torch::cat(bytes))) {
    const auto split =
        of_rank.split_with_sizes({tables[rank++][0].const_data_ptr<std::int64_t>(), own.size()});
    for (std::size_t index = 0; index < own.size(); ++index) parts[index].push_back(split[index]);
  }
  const auto is_divided = tables.select(1, 1).any(0);
  std::vector<Joined> all;
  for (std::size_t index = 0; index < own.size(); ++index) {
    const bool divided = is_divided.const_data_ptr<bool>()[index];
    const std::size_t distinct = divided ? shard_ranks() : 1;
    bool copies_agree = true;
    for (std::size_t holder = distinct; holder < parts[index].size(); ++holder) {
      copies_agree = copies_agree && parts[index][holder].equal(parts[index][holder % distinct]);
    }
    const auto values =
        divided ? torch::cat(c10::ArrayRef(parts[index]).slice(0, distinct)) : bytes[index];
    all.push_back({values.view(own[index].scalar_type()).view(like[index].sizes()), copies_agree});
  }
  return all;
}

inline torch::Tensor joined(const torch::Tensor& own, const torch::Tensor& like) {
  return join_each({own}, {like})[0].whole.to(own.device());
}

// Collective. `net` may have shards.
inline void expect_same_parameters(const torch::nn::Module& net, const torch::nn::Module& alone,
                                   double tolerance) {
  const auto expected = alone.named_parameters();
  EXPECT_EQ(net.named_parameters().keys(), expected.keys());
  const auto own = join_each(net.parameters(), expected.values());
  for (std::size_t index = 0; index < own.size(); ++index) {
    EXPECT_TRUE(near(own[index].whole, *expected[index], tolerance)) << expected[index].key();
    EXPECT_TRUE(own[index].has_same_bits_on_all_ranks) << expected[index].key();
  }
}

// A model in some mode, and a plain copy that plays the one process that sees every batch whole.
// In double, so that a small mistake cannot pass for rounding.
struct ModeTwins {
  using Build = std::function<torch::nn::Sequential(Mode)>;

  explicit ModeTwins(Mode mode, const Build& build = three_blocks,
                     ddplaunch::ReplicaOptions options = {},
                     torch::Dtype its_dtype = torch::kDouble)
      : net(build(mode)), alone(build(Mode::kWhole)), dtype(its_dtype) {
    net->to(dtype);
    alone->to(ctx().device(), dtype);
    options.split = split_for(mode);
    replica = &ctx().replicate(net, options);
    const auto plain = alone->parameters();
    const auto own = join_each(net->parameters(), plain);
    for (std::size_t index = 0; index < own.size(); ++index) {
      plain[index].detach().copy_(own[index].whole);
    }
  }

  torch::Tensor batch(std::int64_t rows) const { return five_wide(rows).to(dtype); }

  void replicated_backward(const torch::Tensor& all, bool sync = true) {
    const auto rows = own_rows(all);
    ctx().backward(mean_loss(net->forward(rows)), {.weight = rows.size(0), .sync = sync});
  }

  void backward(std::int64_t rows) {
    const auto all = batch(rows);
    replicated_backward(all);
    mean_loss(alone->forward(all)).backward();
  }

  void zero_grad(bool set_to_none = true) {
    net->zero_grad(set_to_none);
    alone->zero_grad(set_to_none);
  }

  // Collective.
  void expect_same_weights(double tolerance = 1e-10) const {
    expect_same_parameters(*net, *alone, tolerance);
  }

  // A split gradient cannot be read, but a step of plain SGD shows it.
  void expect_same_gradients(double tolerance = 1e-10) {
    const auto expected = alone->named_parameters();
    for (const auto& parameter : net->named_parameters()) {
      EXPECT_EQ(parameter->grad().defined(), expected[parameter.key()].grad().defined())
          << parameter.key();
    }
    ddplaunch::SGD(net->parameters(), 0.1).step();
    torch::optim::SGD(alone->parameters(), 0.1).step();
    expect_same_weights(tolerance);
  }

  // With even, uneven and empty slices.
  void expect_to_follow(double tolerance = 1e-10) {
    for (const std::int64_t rows : {12, 7, 2}) {
      zero_grad();
      backward(rows);
      expect_same_gradients(tolerance);
    }
  }

  void train(torch::optim::Optimizer& own, torch::optim::Optimizer& plain, int steps = 4) {
    for (int step = 0; step < steps; ++step) {
      own.zero_grad(/*set_to_none=*/step % 2 == 0);
      plain.zero_grad(/*set_to_none=*/step % 2 == 0);
      backward(step % 3 == 2 ? 1 : 7 + step);
      own.step();
      plain.step();
    }
  }

  torch::nn::Sequential net;
  torch::nn::Sequential alone;
  torch::Dtype dtype;
  ddplaunch::Replica* replica;
};
