#include <sstream>

#include "tests/integration/on_every_rank/rank_test.h"

namespace {

namespace optim = torch::optim;
using Tensors = std::vector<torch::Tensor>;

Tensors copies_of(const Tensors& tensors) {
  Tensors copies;
  for (const auto& tensor : tensors) copies.push_back(tensor.detach().clone().requires_grad_());
  return copies;
}

// Lengths around the vector width, two dtypes, and a layout that is not row-major.
Tensors assorted_parameters() {
  return copies_of({shared_randn({37, 11}), shared_randn({}), shared_randn({64}).to(torch::kDouble),
                    shared_randn({4, 3, 2, 2}).to(torch::MemoryFormat::ChannelsLast),
                    shared_randn({0})});
}

// Runs both optimizers on the same gradients, and compares their parameters after each step.
template <class MakeGradient>
void expect_same_steps(optim::Optimizer& ours, const Tensors& parameters, optim::Optimizer& twin,
                       const Tensors& twins, MakeGradient make_gradient, double tolerance = 2e-6) {
  optim::StepLR our_schedule(ours, 4, 0.5);
  optim::StepLR twin_schedule(twin, 4, 0.5);
  for (std::size_t step = 0; step < 12; ++step) {
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const bool skipped = (step + index) % 5 == 4;  // So that step counts differ within a group.
      const auto gradient = skipped ? torch::Tensor() : make_gradient(parameters[index]);
      parameters[index].mutable_grad() = gradient;
      twins[index].mutable_grad() = skipped ? gradient : gradient.clone();
    }
    ours.step();
    twin.step();
    our_schedule.step();
    twin_schedule.step();
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      EXPECT_TRUE(near(parameters[index], twins[index], tolerance))
          << "step " << step << ", parameter " << index;
    }
  }
}

torch::Tensor laid_out_alike(const torch::Tensor& parameter) {
  return torch::randn_like(parameter);
}
torch::Tensor row_major(const torch::Tensor& parameter) {
  return torch::randn_like(parameter).contiguous();
}

struct AdamWCase {
  using Ours = ddplaunch::AdamW;
  using Twin = optim::AdamW;
  using Options = optim::AdamWOptions;
  static constexpr const char* kKernel = "aten::_fused_adamw_";
  static std::vector<Options> options() {
    return {Options(1e-2), Options(1e-2).weight_decay(0.3).betas({0.8, 0.9}).eps(1e-3),
            Options(1e-2).betas({0.9, 0.5}).amsgrad(true)};
  }
};

struct AdamCase {
  using Ours = ddplaunch::Adam;
  using Twin = optim::Adam;
  using Options = optim::AdamOptions;
  static constexpr const char* kKernel = "aten::_fused_adam_";
  static std::vector<Options> options() {
    return {Options(1e-2), Options(1e-2).weight_decay(0.3).eps(1e-3),
            Options(1e-2).betas({0.9, 0.5}).amsgrad(true)};
  }
};

struct SgdCase {
  using Ours = ddplaunch::SGD;
  using Twin = optim::SGD;
  using Options = optim::SGDOptions;
  static constexpr const char* kKernel = "aten::_fused_sgd_";
  static std::vector<Options> options() {
    return {Options(1e-2), Options(1e-2).momentum(0.9).dampening(0.2).weight_decay(0.1),
            Options(1e-2).momentum(0.8).nesterov(true)};
  }
};

template <class Case>
struct Optimizers : testing::Test {
  template <class MakeGradient>
  static void expect_to_follow(const Tensors& parameters, MakeGradient make_gradient,
                               double tolerance = 2e-6) {
    for (const auto& options : Case::options()) {
      const Tensors own = copies_of(parameters);
      const Tensors twins = copies_of(parameters);
      typename Case::Ours ours(own, options);
      typename Case::Twin twin(twins, options);
      expect_same_steps(ours, own, twin, twins, make_gradient, tolerance);
    }
  }
};
using Cases = testing::Types<AdamWCase, AdamCase, SgdCase>;
TYPED_TEST_SUITE(Optimizers, Cases);

TYPED_TEST(Optimizers, FollowTheirTwins) {
  this->expect_to_follow(assorted_parameters(), laid_out_alike);
}

TYPED_TEST(Optimizers, FollowWhenGradientsAreLaidOutOtherwise) {
  this->expect_to_follow(assorted_parameters(), row_major);
}

TYPED_TEST(Optimizers, FollowInHalfPrecision) {
  const auto steady = [](const torch::Tensor& parameter) {
    return torch::rand_like(parameter) + 1;
  };
  const auto small = shared_randn({100}) / 10;
  this->expect_to_follow({small.to(torch::kBFloat16), small.to(torch::kHalf)}, steady, 1e-2);
}

TYPED_TEST(Optimizers, FollowWithGroupsAndATiedWeight) {
  const auto groups = [](const Tensors& of, bool lists_twice) {
    std::vector<optim::OptimizerParamGroup> made;
    made.emplace_back(lists_twice ? Tensors{of[0], of[1], of[0]} : Tensors{of[0], of[1]});
    made.emplace_back(Tensors{of[2], of[3]},
                      std::make_unique<typename TypeParam::Options>(TypeParam::options()[2]));
    return made;
  };
  const Tensors own = assorted_parameters();
  const Tensors twins = copies_of(own);
  typename TypeParam::Ours ours(groups(own, true), TypeParam::options()[1]);
  typename TypeParam::Twin twin(groups(twins, false), TypeParam::options()[1]);
  expect_same_steps(ours, own, twin, twins, laid_out_alike);
}

TYPED_TEST(Optimizers, SaveStateThatTheirTwinsLoad) {
  const Tensors own = assorted_parameters();
  typename TypeParam::Ours ours(own, TypeParam::options()[2]);
  for (const auto& parameter : own) parameter.mutable_grad() = laid_out_alike(parameter);
  ours.step();
  std::stringstream file;
  torch::save(ours, file);
  const Tensors twins = copies_of(own);
  typename TypeParam::Twin twin(twins, TypeParam::options()[2]);
  torch::load(twin, file);
  expect_same_steps(ours, own, twin, twins, laid_out_alike);
}

TYPED_TEST(Optimizers, RunTheClosureAndThenOneFusedKernel) {
  const Tensors own = copies_of({shared_randn({8}), shared_randn({3})});
  typename TypeParam::Ours ours(own, TypeParam::options()[1]);
  const auto stale = own[0].square().sum();
  static int calls = 0;
  calls = 0;
  const auto counter = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& function) -> std::unique_ptr<at::ObserverContext> {
        calls += std::string_view(function.name()) == TypeParam::kKernel ? 1 : 0;
        return nullptr;
      }));
  const auto loss = ours.step([&] {
    auto sum = own[0].sum() + own[1].sum();
    sum.backward();
    return sum;
  });
  at::removeCallback(counter);
  EXPECT_EQ(calls, 1);
  EXPECT_GT(loss.template item<float>(), (own[0].sum() + own[1].sum()).template item<float>());
  EXPECT_THROW(stale.backward(), c10::Error);
}

TEST(OptimizersOnSparse, SgdFollowsItsTwin) {
  const Tensors own = copies_of({shared_randn({6, 2})});
  const Tensors twins = copies_of(own);
  ddplaunch::SGD ours(own, 0.1);
  optim::SGD twin(twins, 0.1);
  expect_same_steps(ours, own, twin, twins, [](const torch::Tensor& like) {
    return torch::randn_like(like).relu().to_sparse(1);
  });
}

}  // namespace
