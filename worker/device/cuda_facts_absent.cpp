#include "worker/device/cuda_facts.h"

namespace ddplaunch {

std::optional<GpuFacts> gpu_facts(c10::Device /*device*/) { return std::nullopt; }

std::shared_ptr<void> pin_host_memory(std::span<char> /*memory*/, c10::Device /*device*/) {
  return nullptr;
}

}  // namespace ddplaunch
