#include "worker/checkpoint/random_state.h"

#include <bit>

namespace ddplaunch {
namespace {

constexpr const char* kSeedKey = "ddplaunch/seed";
constexpr const char* kSharedGeneratorKey = "ddplaunch/shared_generator";

std::string key_of_generator(std::size_t index) {
  return fmt::format("ddplaunch/generators/{}", index);
}

at::Tensor generator_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

// A rank that is new has none stored, and one on another kind of device has none that fits.
void plan_generator(const at::Generator& generator, const std::string& key,
                    Restoration& restoration) {
  const StoredTensor* stored = restoration.has(key) ? restoration.bytes(key) : nullptr;
  if (stored == nullptr || generator_state(generator).sizes() != stored->shape) return;
  restoration.then([handle = generator, stored]() mutable {
    const std::scoped_lock lock(handle.mutex());
    handle.set_state(stored->read());
  });
}

}  // namespace

void collect_random_state(const RandomStreams& random, Entries& shared, Entries& own) {
  shared.push_back({kSeedKey, tensor_of_number(std::bit_cast<std::int64_t>(random.last_seed()))});
  shared.push_back({kSharedGeneratorKey, generator_state(random.shared_generator())});
  std::size_t index = 0;
  for (const at::Generator& generator : random.own_generators()) {
    own.push_back({key_of_generator(index++), generator_state(generator)});
  }
}

void plan_random_state(RandomStreams& random, std::int64_t step, Restoration& restoration) {
  const auto seed = restoration.number<std::int64_t>(kSeedKey).value_or(0);
  restoration.then(
      [&random, seed, step] { random.resume(std::bit_cast<std::uint64_t>(seed), step); });
  plan_generator(random.shared_generator(), kSharedGeneratorKey, restoration);
  std::size_t index = 0;
  for (const at::Generator& generator : random.own_generators()) {
    plan_generator(generator, key_of_generator(index++), restoration);
  }
}

}  // namespace ddplaunch
