#include "tests/integration/on_every_rank/rank_test.h"

namespace {

ddplaunch::Context* context = nullptr;
std::optional<ddplaunch::Mesh> given_mesh;

// --mesh=REPLICATE,TENSOR. The shard axis gets the rest of the ranks.
void init_mesh_if_asked(ddplaunch::Context& given) {
  for (const std::string& argument : given.args()) {
    if (!argument.starts_with("--mesh=")) continue;
    given_mesh = given.init_mesh({.replicate = std::stoi(argument.substr(argument.find('=') + 1)),
                                  .tensor = std::stoi(argument.substr(argument.find(',') + 1))});
  }
}

int run_tests(ddplaunch::Context& given) {
  context = &given;
  init_mesh_if_asked(given);
  given.seed(0);
  at::globalContext().setAllowTF32CuDNN(false);  // Its 10 bits would hide an error of ours.
  int argc = given.argc();
  GTEST_FLAG_SET(brief, !given.is_main());
  testing::InitGoogleTest(&argc, given.argv());
  const bool failed = RUN_ALL_TESTS() != 0;
  return given.any(failed) || testing::UnitTest::GetInstance()->test_to_run_count() == 0 ? 1 : 0;
}

}  // namespace

DDPLAUNCH_MAIN(run_tests)

ddplaunch::Context& ctx() { return *context; }

const ddplaunch::Mesh& mesh() {
  if (!given_mesh) throw std::logic_error("this test needs --mesh=REPLICATE,TENSOR");
  return *given_mesh;
}

int shard_ranks() { return given_mesh ? given_mesh->shard.size() : ctx().world_size(); }

testing::AssertionResult near(const torch::Tensor& actual, const torch::Tensor& expected,
                              double tolerance) {
  if (!actual.defined() || !expected.defined()) {
    return testing::AssertionResult(actual.defined() == expected.defined())
           << (actual.defined() ? "it should be undefined" : "it is undefined");
  }
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) {
    return testing::AssertionFailure() << actual.toString() << actual.sizes() << " should be "
                                       << expected.toString() << expected.sizes();
  }
  const auto precise = [](const torch::Tensor& tensor) {
    return tensor.detach().cpu().to_dense().to(torch::kComplexDouble);
  };
  const double gap =
      actual.numel() == 0 ? 0 : (precise(actual) - precise(expected)).abs().max().item<double>();
  return testing::AssertionResult(gap <= tolerance)
         << "on rank " << ctx().rank() << " the gap is " << gap;
}

testing::AssertionResult same_bits_on_all_ranks(const torch::Tensor& tensor) {
  const auto bits = tensor.detach().to_dense().contiguous().flatten().view(torch::kByte);
  for (const auto& theirs : ctx().all_gather(bits)) {
    if (!theirs.equal(bits)) return testing::AssertionFailure() << "the ranks' bits differ";
  }
  return testing::AssertionSuccess();
}
