#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace ddplaunch {

struct Gpu {
  std::string uuid;
  std::string bus{};  // Its PCI address.
};

// Asks NVML, which creates no CUDA context. Empty if there is no driver. Throws Error if the driver
// does not answer in time.
std::vector<Gpu> installed_gpus(std::chrono::milliseconds timeout);

// The GPUs that CUDA_VISIBLE_DEVICES shows.
struct VisibleGpus {
  std::vector<std::string> entries{};           // One per GPU, in CUDA's order, without spaces.
  std::vector<std::string> buses{};             // Empty for a MIG instance.
  std::optional<std::string> unknown_entry{};   // Names no GPU, so CUDA ignores the rest.
  std::optional<std::string> repeated_entry{};  // CUDA then shows no GPU at all.
};

VisibleGpus visible_gpus(const std::vector<Gpu>& installed,
                         const std::optional<std::string>& variable);

inline bool is_mig_instance(const std::string& entry) { return entry.starts_with("MIG-"); }

}  // namespace ddplaunch
