#include "worker/runtime/tuning.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "common/cores.h"
#include "common/log.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

class AlignedMalloc final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    const std::size_t padded = bytes + c10::gAlignment;
    auto* block = static_cast<unsigned char*>(padded > bytes ? std::malloc(padded) : nullptr);
    if (block == nullptr) c10::profiledCPUMemoryReporter().OutOfMemory(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "the host has no ",
                     format_bytes(static_cast<std::int64_t>(bytes)), " left for a tensor.");
    // The byte before the tensor says where the block starts.
    const auto shift = c10::gAlignment - reinterpret_cast<std::uintptr_t>(block) % c10::gAlignment;
    unsigned char* data = block + shift;
    data[-1] = static_cast<unsigned char>(shift);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* untyped) {
    if (untyped == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(untyped);
    auto* data = static_cast<unsigned char*>(untyped);
    std::free(data - data[-1]);
  }
};

// glibc hands large blocks back to the kernel as they are freed, so every step would fault in and
// zero all of its activations and gradients again.
void keep_freed_memory(const Variables& environment) {
  if (find_variable(environment, "GLIBC_TUNABLES").value_or("").find("glibc.malloc.") !=
      std::string::npos) {
    return;
  }
  if (!find_variable(environment, "MALLOC_MMAP_MAX_")) mallopt(M_MMAP_MAX, 0);
  if (!find_variable(environment, "MALLOC_TRIM_THRESHOLD_")) mallopt(M_TRIM_THRESHOLD, -1);
}

// Rank 0 holds two sockets for each rank, and the usual soft limit is 1024.
void allow_many_open_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// If determinism was on when NCCL connected, LibTorch has set NCCL_ALGO itself.
bool may_use_nvls(const Variables& environment) {
  return !find_variable(environment, "NCCL_ALGO") &&
         find_variable(environment, "NCCL_NVLS_ENABLE") != "0";
}

}  // namespace

void reuse_host_tensors_memory() {
  static auto* const only = new AlignedMalloc;  // Never destroyed, as static tensors outlive it.
  c10::SetCPUAllocator(only);
}

void tune_process(const RankInfo& info, const Settings& settings, const Variables& environment) {
  keep_freed_memory(environment);
  reuse_host_tensors_memory();
  allow_many_open_files();
  // LibTorch keeps NCCL from adding in the NVSwitch (NVLS), whose order varies, only if determinism
  // is on before NCCL connects.
  if (settings.deterministic) at::globalContext().setDeterministicAlgorithms(true, false);
  // LibTorch warns that a send waits for its group's earlier calls, which Group::send promises.
  setenv("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0", /*overwrite=*/0);
  if (!find_variable(environment, kThreadsVariable)) {
    at::set_num_threads(threads_per_rank(usable_cores(), info.local_world_size));
  }
  // The trainer and its libraries find the same variables, whichever launcher started the worker.
  for (const auto& [name, value] : {std::pair("RANK", info.rank),
                                    {"WORLD_SIZE", info.world_size},
                                    {"LOCAL_RANK", info.local_rank}}) {
    if (info.world_size > 1) setenv(name, std::to_string(value).c_str(), /*overwrite=*/1);
  }
  // The launcher forwards these signals, and they must not kill a trainer that does not use them.
  for (const int signal : {SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  // Line buffering, also for a file, because a rank that is killed never flushes.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
}

LateDeterminismWarning::LateDeterminismWarning(const ProcessGroup& group)
    : is_armed_(group.rank() == 0 && group.size() > 1 &&
                group.backend_kind() == BackendKind::kNccl && may_use_nvls(process_environment())) {
}

void LateDeterminismWarning::check() {
  if (!is_armed_ || !at::globalContext().deterministicAlgorithms()) return;
  is_armed_ = false;
  log_warning(
      "the trainer has turned on deterministic algorithms, but NCCL had started before that. On "
      "GPUs with an NVSwitch, its sums may still differ from run to run. Start the job with "
      "--deterministic, or with DDPLAUNCH_DETERMINISTIC=1.");
}

}  // namespace ddplaunch
