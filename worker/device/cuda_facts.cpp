#include "worker/device/cuda_facts.h"

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>
#include <fmt/format.h>

// GCC cannot compile Boost's vector code for this in a build that is not optimized.
#define BOOST_UUID_NO_SIMD
#include <bit>
#include <boost/uuid/uuid_io.hpp>

namespace ddplaunch {
namespace {

std::string cuda_version(cudaError_t (*ask)(int*)) {
  int version = 0;
  C10_CUDA_CHECK(ask(&version));
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

std::optional<GpuFacts> gpu_facts(c10::Device device) {
  if (!device.is_cuda()) return std::nullopt;
  cudaDeviceProp gpu{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, device.index()));
  return GpuFacts{
      .model = gpu.name,
      .uuid = to_string(std::bit_cast<boost::uuids::uuid>(gpu.uuid)),
      .bus = fmt::format("{:04x}:{:02x}:{:02x}", gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID),
      .runtime_version = cuda_version(cudaRuntimeGetVersion),
      .driver_version = cuda_version(cudaDriverGetVersion),
      .architecture = fmt::format("sm_{}{}", gpu.major, gpu.minor)};
}

std::shared_ptr<void> pin_host_memory(std::span<char> memory, c10::Device device) {
  if (!device.is_cuda()) return nullptr;
  const c10::DeviceGuard own_context(device);
  if (cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable) != cudaSuccess) {
    std::ignore = cudaGetLastError();  // Otherwise the next kernel's launch would report it.
    return nullptr;
  }
  return {memory.data(), [device](void* start) {
            const c10::DeviceGuard same_context(device);
            std::ignore = cudaHostUnregister(start);
          }};
}

}  // namespace ddplaunch
