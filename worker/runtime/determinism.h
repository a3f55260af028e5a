#pragma once

#include "worker/comm/group.h"

namespace ddplaunch {

// For --deterministic. Call it before the group connects: LibTorch keeps NCCL from adding in the
// NVSwitch (NVLS), whose order varies, only if determinism is on by then.
void use_deterministic_algorithms();

// Warns once if the trainer turns determinism on when that is too late for NCCL.
class LateDeterminismWarning {
 public:
  // `group` has connected, and the trainer has not started.
  explicit LateDeterminismWarning(const Group& group);

  void check();

 private:
  bool is_armed_;
};

}  // namespace ddplaunch
