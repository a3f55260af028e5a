#pragma once

#include <string>
#include <vector>

#include "worker/data/upload.h"
#include "worker/device/device.h"
#include "worker/metrics/profile.h"
#include "worker/metrics/throughput.h"
#include "worker/parallel/health.h"
#include "worker/runtime/step_controller.h"
#include "worker/runtime/step_graph.h"
#include "worker/runtime/tuning.h"
#include "worker/status/launcher_link.h"

namespace ddplaunch::detail {

// Owns all that is behind a Context, and gives each part the other parts that it needs.
struct Runtime {
  Runtime(World& its_world, StatusReporter& its_status, Metrics& its_metrics,
          const Settings& settings, char** trainer_argv)
      : world(its_world),
        status(its_status),
        metrics(its_metrics),
        argv(trainer_argv),
        audit(group.rank(), settings.strict_placement),
        throughput(settings.max_steps),
        profile(group, settings),
        snapshots(world, take_inherited(kSnapshotFdVariable), settings.snapshot_percent),
        controller(status, control, parallel, snapshots, metrics, timer, settings.max_steps) {
    registry.activate();
    for (const char* const* word = argv + 1; *word != nullptr; ++word) args.emplace_back(*word);
  }
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() {
    for (const auto& graph : step_graphs) {
      if (const auto alive = graph.lock()) alive->forget();
    }
  }

  void on_backward(const at::Tensor& loss, double weight) {
    if (weight != 0) slices.require_dummies_noticed();
    timer.end_set_up();
    throughput.on_backward();
    late_determinism.check();
    metrics.on_backward(loss, /*has_samples=*/weight != 0);
  }

  World& world;
  const ProcessGroup& group = world.group();
  StatusReporter& status;
  Metrics& metrics;  // It outlives the Runtime, as it prints its last line when all ranks are done.
  char** argv;
  std::vector<std::string> args;
  PlacementAudit audit;
  LateDeterminismWarning late_determinism{group};
  UploadStream uploads{group.device()};
  CurrentSlices slices;
  RandomStreams random{world.mesh()};
  ParameterRegistry registry{&world.mesh()};
  ControlFlags control;
  DataParallel parallel{world, registry, random, control,
                        std::bind_front(&Runtime::on_backward, this)};
  HealthCheck health{group, status, parallel};
  PhaseTimer timer{status};
  Throughput throughput;
  Profile profile;
  Snapshots snapshots;
  StepController controller;
  std::vector<std::weak_ptr<StepGraph>> step_graphs;
  InputCheck target_check;
  bool has_stepped = false;  // In this process, which may have resumed at any step.
  std::uint64_t loaders_in_this_step = 0;
  int splits = 0;
  bool has_warned_of_cut_graph = false;
};

}  // namespace ddplaunch::detail
