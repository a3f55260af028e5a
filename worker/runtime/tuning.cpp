#include "worker/runtime/tuning.h"

#include <ATen/Parallel.h>
#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>

#include "common/cores.h"
#include "worker/runtime/host_allocator.h"

namespace ddplaunch {
namespace {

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

}  // namespace

void tune_process(const RankInfo& info, const Variables& environment) {
  keep_freed_memory(environment);
  reuse_host_tensors_memory();
  allow_many_open_files();
  if (!find_variable(environment, kThreadsVariable)) {
    at::set_num_threads(threads_per_rank(usable_cores(), info.local_world_size));
  }
  // Whoever has started the worker, the trainer and its libraries find the same names.
  for (const auto& [name, value] : {std::pair("RANK", info.rank),
                                    {"WORLD_SIZE", info.world_size},
                                    {"LOCAL_RANK", info.local_rank}}) {
    if (info.world_size > 1) setenv(name, std::to_string(value).c_str(), /*overwrite=*/1);
  }
  // The launcher passes these on, and a trainer with no use for them should not die of them.
  for (const int signal : {SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  // Whole lines as they come, also into a file: a rank that is killed never flushes.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
}

}  // namespace ddplaunch
