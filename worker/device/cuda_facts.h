#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <optional>
#include <span>
#include <string>

// What only CUDA's own API can do. The functions are defined in cuda_facts.cpp, or in
// cuda_facts_absent.cpp.
namespace ddplaunch {

struct GpuFacts {
  std::string model;
  std::string uuid;  // A MIG instance has its own.
  std::string bus;   // The PCI address, which the instances of one GPU share.
  std::string runtime_version;
  std::string driver_version;
  std::string architecture;  // As in "sm_90".
};

// Nothing unless `device` is a CUDA device. It creates no context.
std::optional<GpuFacts> gpu_facts(c10::Device device);

// Pins host memory for copies from `device`, for as long as the result lives. That is null if the
// device is no CUDA device, or if the system refuses. LibTorch would take up to twice the memory.
std::shared_ptr<void> pin_host_memory(std::span<char> memory, c10::Device device);

}  // namespace ddplaunch
