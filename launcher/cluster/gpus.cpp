#include "launcher/cluster/gpus.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <future>
#include <set>
#include <thread>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

// Declared here so that a build without the CUDA toolkit can count GPUs. Each returns 0 on success.
struct Nvml {
  struct PciInfo {
    std::array<char, 16> bus;
    std::array<char, 52> other_fields;
  };

  int (*init)();
  int (*shutdown)();
  int (*count)(unsigned* count);
  int (*handle)(unsigned index, void** device);
  int (*uuid)(void* device, char* text, unsigned capacity);
  int (*pci)(void* device, PciInfo* info);
};

template <class Function>
bool find_symbol(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

std::optional<Nvml> load_nvml() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  Nvml nvml{};
  const bool complete = library != nullptr && find_symbol(library, "nvmlInit_v2", nvml.init) &&
                        find_symbol(library, "nvmlShutdown", nvml.shutdown) &&
                        find_symbol(library, "nvmlDeviceGetCount_v2", nvml.count) &&
                        find_symbol(library, "nvmlDeviceGetHandleByIndex_v2", nvml.handle) &&
                        find_symbol(library, "nvmlDeviceGetUUID", nvml.uuid) &&
                        find_symbol(library, "nvmlDeviceGetPciInfo_v3", nvml.pci);
  return complete ? std::optional(nvml) : std::nullopt;
}

// The one GPU that an entry of CUDA_VISIBLE_DEVICES names.
std::optional<Gpu> gpu_named_by(const std::string& entry, const std::vector<Gpu>& installed) {
  if (installed.empty()) return std::nullopt;
  if (is_mig_instance(entry)) return Gpu{entry};  // NVML's list has no MIG instances.
  if (entry.starts_with("GPU-")) {
    const auto matches = [&](const Gpu& gpu) { return gpu.uuid.starts_with(entry); };
    if (std::ranges::count_if(installed, matches) != 1) return std::nullopt;
    return *std::ranges::find_if(installed, matches);
  }
  std::size_t index = installed.size();
  std::from_chars(entry.data(), entry.data() + entry.size(), index);
  return index < installed.size() ? std::optional(installed[index]) : std::nullopt;
}

std::vector<Gpu> ask_nvml() {
  const auto nvml = load_nvml();
  if (!nvml || nvml->init() != 0) return {};
  std::vector<Gpu> gpus;
  unsigned count = 0;
  nvml->count(&count);
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    std::array<char, 96> uuid{};
    // NVML also counts GPUs that a scheduler does not let us use, but gives no handle for them.
    if (nvml->handle(index, &device) == 0 && nvml->uuid(device, uuid.data(), uuid.size()) == 0) {
      alignas(unsigned) Nvml::PciInfo pci{};
      nvml->pci(device, &pci);
      gpus.push_back({uuid.data(), pci.bus.data()});
    }
  }
  nvml->shutdown();
  return gpus;
}

}  // namespace

std::vector<Gpu> installed_gpus(std::chrono::milliseconds timeout) {
  std::packaged_task<std::vector<Gpu>()> task(ask_nvml);
  auto answer = task.get_future();
  std::thread asker(std::move(task));
  if (answer.wait_for(timeout) == std::future_status::timeout) {
    asker.detach();
    throw Error(kExitHang,
                "the NVIDIA driver has not listed its GPUs after {}, so it or a GPU is stuck. See "
                "nvidia-smi and dmesg, or run with --device cpu.",
                format_duration(timeout));
  }
  asker.join();
  return answer.get();
}

VisibleGpus visible_gpus(const std::vector<Gpu>& installed,
                         const std::optional<std::string>& variable) {
  std::vector<std::string> entries = split_list(variable.value_or(""));
  while (!variable && entries.size() < installed.size()) {
    entries.push_back(std::to_string(entries.size()));
  }

  VisibleGpus visible;
  std::set<std::string> uuids;
  for (const std::string& entry : entries) {
    const auto gpu = gpu_named_by(entry, installed);
    if (!gpu) {
      visible.unknown_entry = entry;
      break;
    }
    if (!uuids.insert(gpu->uuid).second) return {.repeated_entry = entry};
    visible.entries.push_back(entry);
    visible.buses.push_back(gpu->bus);
  }
  return visible;
}

}  // namespace ddplaunch
