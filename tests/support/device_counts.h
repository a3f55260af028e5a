#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>

// What this process has asked of its devices. The simulated devices and the stand-in for CUDA both
// keep these counts.
struct DeviceCounts {
  // Calls that block the host until the device is done, whether or not it had work left.
  std::int64_t host_waits = 0;
  // Kernels. The simulated devices count one for each operator that is not a view or a copy.
  std::int64_t launches = 0;
  // Copies between a device and host memory that is not pinned.
  std::int64_t pageable_copies = 0;
  // The size of each device collective's whole tensor. An all-reduce counts twice, as it is a
  // reduce-scatter and an all-gather.
  std::int64_t collective_bytes = 0;

  DeviceCounts operator-(const DeviceCounts& earlier) const {
    return {host_waits - earlier.host_waits, launches - earlier.launches,
            pageable_copies - earlier.pageable_copies, collective_bytes - earlier.collective_bytes};
  }
};

inline DeviceCounts device_counts() {
  const auto read =
      reinterpret_cast<void (*)(DeviceCounts*)>(dlsym(RTLD_DEFAULT, "rig_device_counts"));
  if (read == nullptr) throw std::runtime_error("this test needs the rig's devices");
  DeviceCounts counts;
  read(&counts);
  return counts;
}
