#include "worker/parallel/random_streams.h"

#include <ATen/Context.h>

#include <bit>
#include <string_view>
#include <utility>

#include "common/log.h"
#include "common/random.h"
#include "worker/comm/collectives.h"
#include "worker/compat/tensors.h"

namespace ddplaunch {
namespace {

constexpr std::uint64_t kSharedStream = ~std::uint64_t{0};  // No rank has this number.
constexpr unsigned kDigestBits = 40;                        // Their sum must not overflow.

}  // namespace

RandomStreams::RandomStreams(const ProcessGroup& group)
    : group_(group), shared_(new_host_generator(derive_seed(0, kSharedStream))) {}

void RandomStreams::seed(std::uint64_t seed) {
  std::vector<std::int64_t> mains{group_.rank() == 0 ? std::bit_cast<std::int64_t>(seed) : 0};
  all_reduce(group_, mains, Op::kSum, "ctx.seed");
  seed_ = std::bit_cast<std::uint64_t>(mains[0]);
  const auto rank = static_cast<std::uint64_t>(group_.rank());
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

std::int64_t RandomStreams::digest_if_drawn() {
  if (group_.size() == 1) return 0;
  at::Generator generator = at::globalContext().defaultGenerator(group_.device());
  std::unique_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  lock.unlock();
  const std::string_view bytes(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  const auto digest =
      static_cast<std::int64_t>(std::hash<std::string_view>()(bytes) >> (64 - kDigestBits));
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
