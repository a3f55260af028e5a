#pragma once

#include "tests/integration/on_every_rank/rank_test.h"

// Any layers, with the forward pass left to the test.
struct Layers : torch::nn::Module {
  template <class Layer>
  Layer add(Layer layer) {
    return register_module(std::to_string(children().size()), std::move(layer));
  }
};

struct Mlp : Layers {
  torch::nn::Linear hidden = add(torch::nn::Linear(5, 8));
  torch::nn::Linear out = add(torch::nn::Linear(8, 2));

  torch::Tensor forward(const torch::Tensor& x) { return out(hidden(x).tanh()); }
};

// This rank's rows. With fewer rows than ranks, the last ranks get none.
inline torch::Tensor own_rows(const torch::Tensor& batch) {
  return batch.tensor_split(ctx().world_size()).at(ctx().rank());
}

// NaN for no rows, as any mean is.
inline torch::Tensor mean_loss(const torch::Tensor& output) {
  return (output - 0.5).abs().square().mean();
}

// A replicated model, and a plain copy that plays the one process that sees every batch whole.
template <class Net>
struct Twins {
  explicit Twins(const ddplaunch::ReplicaOptions& options = {})
      : replica(ctx().replicate(net, options)) {
    const torch::NoGradGuard no_grad;
    if (options.move) alone.to(ctx().device());
    const auto copy = [](const std::vector<torch::Tensor>& from,
                         const std::vector<torch::Tensor>& to) {
      for (std::size_t index = 0; index < from.size(); ++index) to[index].copy_(from[index]);
    };
    copy(net.parameters(), alone.parameters());
    copy(net.buffers(), alone.buffers());
  }

  void replicated_backward(const torch::Tensor& batch, bool sync = true) {
    const auto rows = own_rows(batch);
    ctx().backward(mean_loss(net.forward(rows)), {.weight = rows.size(0), .sync = sync});
  }

  void backward(const torch::Tensor& batch) {
    replicated_backward(batch);
    mean_loss(alone.forward(batch)).backward();
  }

  void zero_grad(bool set_to_none = true) {
    net.zero_grad(set_to_none);
    alone.zero_grad(set_to_none);
  }

  // Collective.
  void expect_same_gradients(double tolerance = 1e-6) {
    const auto expected = alone.named_parameters();
    for (const auto& parameter : net.named_parameters()) {
      const torch::Tensor& gradient = parameter->grad();
      EXPECT_TRUE(near(gradient, expected[parameter.key()].grad(), tolerance)) << parameter.key();
      const auto or_nothing = gradient.defined() ? gradient : torch::zeros({1}, ctx().device());
      EXPECT_TRUE(same_bits_on_all_ranks(or_nothing)) << parameter.key();
    }
  }

  // Three backward passes, as the first lays the buckets out and the others reuse them.
  template <class MakeBatch>
  void expect_to_follow(MakeBatch make_batch, double tolerance = 1e-6) {
    for (const std::int64_t rows : {12, 7, 1}) {
      zero_grad();
      backward(make_batch(rows));
      expect_same_gradients(tolerance);
    }
  }

  Net net;
  Net alone;
  ddplaunch::Replica& replica;
};

inline torch::Tensor five_wide(std::int64_t rows) { return shared_randn({rows, 5}); }
