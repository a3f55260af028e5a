#include "worker/parallel/random_streams.h"

#include <ATen/Context.h>

#include <bit>
#include <string_view>
#include <utility>

#include "common/log.h"
#include "common/random.h"
#include "worker/autograd/recomputation.h"
#include "worker/capture/recording.h"
#include "worker/comm/collectives.h"
#include "worker/compat/tensors.h"
#include "worker/device/graph.h"

namespace ddplaunch {
namespace {

constexpr std::uint64_t kSharedStream = ~std::uint64_t{0};  // No rank has this number.
constexpr unsigned kDigestBits = 40;                        // Their sum must not overflow.
// Stands for the digest that the generator will have when a fork has ended.
constexpr std::int64_t kDigestAfterFork = -1;

std::uint64_t digest_of_state(const at::Tensor& state) {
  return std::hash<std::string_view>()(
      {static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
}

}  // namespace

RandomStreams::RandomStreams(const DeviceMesh& mesh)
    : mesh_(mesh), shared_(new_host_generator(derive_seed(0, kSharedStream))) {}

void RandomStreams::seed(std::uint64_t seed) {
  std::vector<std::int64_t> mains{group_.rank() == 0 ? std::bit_cast<std::int64_t>(seed) : 0};
  all_reduce(group_, mains, Op::kSum, "ctx.seed");
  seed_ = std::bit_cast<std::uint64_t>(mains[0]);
  const auto rank = static_cast<std::uint64_t>(mesh_.data().rank());
  at::manual_seed(rank == 0 ? seed_ : derive_seed(seed_, rank));
  const std::scoped_lock lock(shared_.mutex());
  shared_.set_current_seed(derive_seed(seed_, kSharedStream));
}

std::vector<at::Generator> RandomStreams::own_generators() const {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(c10::kCPU)};
  for (const c10::Device device : group_.devices()) {
    if (!device.is_cpu()) generators.push_back(at::globalContext().defaultGenerator(device));
  }
  return generators;
}

void RandomStreams::resume(std::uint64_t seed, std::int64_t step) {
  seed_ = seed;
  at::manual_seed(derive_seed(derive_seed(seed, static_cast<std::uint64_t>(group_.rank())),
                              static_cast<std::uint64_t>(step)));
}

void RandomStreams::follow_tensor_group() const {
  const ProcessGroup* group = mesh_.tensor();
  if (group == nullptr) return;
  for (const at::Generator& generator : own_generators()) {
    const at::Tensor state = exchange_state(generator, {});
    broadcast(*group, state, 0);
    exchange_state(generator, state);
  }
}

// The seeds follow from the generators' states. So a checkpoint or a recomputation needs no more.
Tensors RandomStreams::fork() {
  if (mesh_.tensor() == nullptr) return {};
  refuse_in_captured_step("ctx.fork_rng sets the random generator", "Use one of the two.");
  if (digest_at_column_layer_ && digest_at_column_layer_ == digest_of_generator()) {
    digest_at_column_layer_ = kDigestAfterFork;
  }
  Tensors states;
  for (at::Generator& generator : own_generators()) {
    std::ignore = at::rand({1}, generator.device());  // The next fork must get other seeds.
    const std::uint64_t digest =
        digest_of_state(states.emplace_back(exchange_state(generator, {})));
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(
        derive_seed(digest, static_cast<std::uint64_t>(mesh_.tensor()->rank())));
  }
  return states;
}

void RandomStreams::end_fork(const Tensors& states) {
  const std::vector<at::Generator> generators = own_generators();
  // In reverse, as a device may use the host's generator.
  for (std::size_t index = states.size(); index-- > 0;) {
    exchange_state(generators[index], states[index]);
  }
  if (digest_at_column_layer_ == kDigestAfterFork) digest_at_column_layer_ = digest_of_generator();
}

void RandomStreams::on_column_layer() {
  if (!group_.is_main() || row_layers_to_check_ == 0 || !at::GradMode::is_enabled() ||
      Recomputation::is_rerunning() || is_capturing()) {
    return;
  }
  digest_at_column_layer_ = digest_of_generator();
}

void RandomStreams::on_row_layer() {
  const auto earlier = std::exchange(digest_at_column_layer_, std::nullopt);
  if (!earlier || is_capturing()) return;
  --row_layers_to_check_;
  if (earlier == kDigestAfterFork || earlier == digest_of_generator()) return;
  row_layers_to_check_ = 0;
  log_warning(
      "random numbers were drawn between a ColumnParallelLinear and a RowParallelLinear. The ranks "
      "of a tensor group draw the same ones, so their parts of a layer share a dropout mask. Draw "
      "them while the result of ctx.fork_rng() lives.");
}

std::int64_t RandomStreams::digest_of_generator() const {
  at::Generator generator = at::globalContext().defaultGenerator(group_.device());
  std::unique_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  lock.unlock();
  return static_cast<std::int64_t>(digest_of_state(state) >> (64 - kDigestBits));
}

std::int64_t RandomStreams::digest_if_drawn() {
  if (mesh_.data().size() == 1) return 0;
  const std::int64_t digest = digest_of_generator();
  // Equal seeds are harmless if the loop draws nothing, so the first call only stores the digest.
  return std::exchange(last_digest_, digest).value_or(digest) == digest ? 0 : digest;
}

void RandomStreams::warn_if_equal(std::int64_t own_digest, std::int64_t sum_of_digests) {
  if (warned_ || group_.rank() != 0 || own_digest == 0) return;
  if (sum_of_digests != own_digest * group_.size()) return;
  warned_ = true;
  log_warning(
      "all ranks draw the same random numbers, so they share their dropout masks and noise. Call "
      "ctx.seed(n) in place of torch::manual_seed(n).");
}

}  // namespace ddplaunch
