#include "worker/data/batch_source.h"

#include <utility>

#include "common/error.h"
#include "common/random.h"
#include "worker/data/permutation.h"

namespace ddplaunch {

std::uint64_t BatchSource::PassInfo::seed_of_samples(std::uint64_t loader_seed) const {
  return derive_seed(hash_pair(loader_seed, static_cast<std::uint64_t>(epoch)),
                     static_cast<std::uint64_t>(passes_done));
}

void require_valid_batch_size(std::int64_t global_batch_size, int world_size) {
  if (global_batch_size >= world_size) return;
  throw Error(kExitUsage,
              "the global batch size is {}, but {} rank{} must share it and each needs a sample. "
              "Raise it to at least {}{}.",
              global_batch_size, world_size, world_size == 1 ? "" : "s", world_size,
              world_size > 1 && global_batch_size > 0 ? ", or lower --nproc" : "");
}

void require_valid_workers(int workers) {
  constexpr int kMaxWorkers = 256;
  if (workers >= 0 && workers <= kMaxWorkers) return;
  throw Error(kExitUsage, "the loader's workers is {}, but it must be from 0 to {}.", workers,
              kMaxWorkers);
}

void require_a_full_batch(std::size_t samples, const LoaderOptions& options) {
  if (!options.drop_last || std::cmp_greater_equal(samples, options.global_batch_size)) return;
  throw Error(kExitUsage,
              "the dataset has {} samples and a global batch takes {}, so drop_last leaves no "
              "steps. Lower the batch size, or turn drop_last off.",
              samples, options.global_batch_size);
}

}  // namespace ddplaunch
