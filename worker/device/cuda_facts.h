#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>

// Facts that only CUDA's own API knows. Asking for them creates no context. The function is defined
// in cuda_facts.cpp, or in cuda_facts_absent.cpp.
namespace ddplaunch {

struct GpuFacts {
  std::string model;
  std::string uuid;  // A MIG instance has its own.
  std::string bus;   // The PCI address, which the instances of one GPU share.
  std::string runtime_version;
  std::string driver_version;
};

// Nothing unless `device` is a CUDA device.
std::optional<GpuFacts> gpu_facts(c10::Device device);

}  // namespace ddplaunch
