#pragma once

#include "common/environment.h"
#include "common/settings.h"
#include "worker/comm/process_group.h"

// Settings of the whole process.
namespace ddplaunch {

// Sets up the allocator, threads, the limit of open files, signals, stdout and determinism. The
// user's own variables take priority. Call it before any tensor, thread or connection exists.
void tune_process(const RankInfo& info, const Settings& settings, const Variables& environment);

// Makes LibTorch take host tensors from malloc, and align them itself. Its default, posix_memalign,
// needs a larger gap than a freed tensor of the same size leaves. Each step's tensors would then
// spread over more memory, and would not reuse the memory that is still in the cache.
void reuse_host_tensors_memory();

// Warns once if the trainer turns determinism on when it is too late for NCCL.
class LateDeterminismWarning {
 public:
  // `group` has connected, and the trainer has not started.
  explicit LateDeterminismWarning(const ProcessGroup& group);

  void check();

 private:
  bool is_armed_;
};

}  // namespace ddplaunch
