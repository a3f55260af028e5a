#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>

#include <cstdint>
#include <string>
#include <vector>

#include "common/environment.h"
#include "worker/checkpoint/step_boundary.h"
#include "worker/comm/group.h"
#include "worker/data/upload.h"
#include "worker/device/audit.h"
#include "worker/metrics/meters.h"
#include "worker/metrics/metrics.h"
#include "worker/metrics/profile.h"
#include "worker/parallel/data_parallel.h"
#include "worker/parallel/health.h"
#include "worker/parallel/random_streams.h"
#include "worker/runtime/determinism.h"

namespace ddplaunch::detail {

// What stands behind a Context.
struct Services {
  Services(Group& joined, Metrics& its_metrics, const RankInfo& info, const Settings& settings,
           char** trainer_argv)
      : group(joined),
        local_rank(info.local_rank),
        argv(trainer_argv),
        audit(info.rank, settings.strict_placement),
        late_determinism(joined),
        lane(joined.device()),
        random(joined),
        parallel(joined, random),
        health(joined, parallel),
        metrics(its_metrics),
        meters{Pace(settings.max_steps), TimeSheet(joined.lockstep())},
        profile(joined, settings),
        boundary(joined, parallel, random, meters.time, settings.max_steps) {
    for (const char* const* argument = argv + 1; *argument != nullptr; ++argument) {
      args.emplace_back(*argument);
    }
  }

  void backward(const at::Tensor& loss, const BackwardOptions& options, double loss_scale = 1) {
    RECORD_USER_SCOPE("ctx.backward");
    meters.time.end_set_up();
    meters.pace.note_backward();
    late_determinism.check();
    at::autocast::clear_cache();  // The weights are about to change.
    parallel.backward(loss, options, loss_scale);
    metrics.note_loss(loss, /*counts=*/options.weight != 0);
    group.note_progress();
  }

  Group& group;
  int local_rank;
  char** argv;
  std::vector<std::string> args;
  PlacementAudit audit;
  LateDeterminismWarning late_determinism;
  UploadLane lane;
  RandomStreams random;
  DataParallel parallel;
  HealthWatch health;
  Metrics& metrics;  // Its last line comes after the ranks have parted.
  Meters meters;
  Profile profile;
  StepBoundary boundary;
  std::int64_t steps = 0;
  bool has_stepped = false;  // In this process, which may have begun at any step.
};

}  // namespace ddplaunch::detail
