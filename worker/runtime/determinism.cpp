#include "worker/runtime/determinism.h"

#include <ATen/Context.h>

#include "common/environment.h"
#include "common/log.h"

namespace ddplaunch {
namespace {

// With determinism on, LibTorch has set the first of these itself.
bool may_use_nvls(const Variables& environment) {
  return !find_variable(environment, "NCCL_ALGO") &&
         find_variable(environment, "NCCL_NVLS_ENABLE") != "0";
}

}  // namespace

void use_deterministic_algorithms() {
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
}

LateDeterminismWarning::LateDeterminismWarning(const Group& group)
    : is_armed_(group.rank() == 0 && group.size() > 1 && group.backend() == BackendKind::kNccl &&
                may_use_nvls(process_environment())) {}

void LateDeterminismWarning::check() {
  if (!is_armed_ || !at::globalContext().deterministicAlgorithms()) return;
  is_armed_ = false;
  log_warning(
      "the trainer has turned on deterministic algorithms, but NCCL had started before that. On "
      "GPUs with an NVSwitch, its sums may still differ from run to run. Start the job with "
      "--deterministic, or with DDPLAUNCH_DETERMINISTIC=1.");
}

}  // namespace ddplaunch
