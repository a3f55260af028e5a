#pragma once

namespace ddplaunch {

// Has LibTorch take host tensors from malloc, and align them itself. It would use posix_memalign,
// for which glibc wants a larger gap than a freed tensor of the same size leaves, so a step's
// tensors would spread over ever more memory, and never find the last one's in the cache.
void reuse_host_tensors_memory();

}  // namespace ddplaunch
