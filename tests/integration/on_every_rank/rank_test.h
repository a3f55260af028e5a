#pragma once

#include <ddplaunch/ddplaunch.h>
#include <gmock/gmock.h>
#include <torch/torch.h>

// The tests in this folder are one trainer: every rank of a real job runs each of them. They use
// EXPECT and not ASSERT, since a rank that leaves a test early strands the others.

ddplaunch::Context& ctx();
// Only the suites TensorParallel and Groups can run on a mesh that has a tensor axis.
const ddplaunch::Mesh& mesh();
int shard_ranks();

// The same values on every rank, and other ones at each call.
inline torch::Tensor shared_randn(at::IntArrayRef shape) {
  return torch::randn(shape, ctx().shared_generator()).to(ctx().device());
}

testing::AssertionResult near(const torch::Tensor& actual, const torch::Tensor& expected,
                              double tolerance = 1e-6);

// Collective.
testing::AssertionResult same_bits_on_all_ranks(const torch::Tensor& tensor);
