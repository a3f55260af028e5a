#pragma once

#include <ddplaunch/captured_step.h>

#include <memory>
#include <string>
#include <vector>

#include "worker/capture/recording.h"
#include "worker/data/current_slices.h"
#include "worker/device/graph.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch::detail {

// Decides how each call of a captured step runs. Two calls with equal shapes are traced, and must
// be alike. The next is captured, and later ones replay the graph. NCCL needs all ranks to replay
// or none, so they agree before each call. On CPUs the calls are only traced.
class StepGraph {
 public:
  StepGraph(DataParallel& parallel, const CurrentSlices& slices)
      : parallel_(parallel), slices_(slices), device_(parallel.group().device()) {}

  at::Tensor run(Tensors inputs, const StepFunction& function);
  // NCCL's shutdown waits until no graph holds a collective.
  void forget();

 private:
  // All that must be equal between a call and the graph.
  using Key = std::vector<std::int64_t>;
  // What each parameter's .grad() is.
  using Gradients = std::vector<std::pair<at::Tensor, at::Tensor>>;

  struct Graph {
    std::unique_ptr<DeviceGraph> on_device;
    Tensors inputs{};
    at::Tensor result{};
    Gradients gradients{};
    int checked_replays = 0;
  };

  Key key_of(const Tensors& inputs) const;
  void follow_changes(const Key& key);
  at::Tensor run_function(Recording& recording, const Tensors& inputs,
                          const StepFunction& function) const;
  at::Tensor run_eagerly(const Key& key, const Tensors& inputs, const StepFunction& function);
  void adopt(std::unique_ptr<Recording> recording, const Key& key);
  void require_like_reference(Recording& recording) const;
  void capture(const Tensors& inputs, const StepFunction& function);
  at::Tensor replay(Graph& graph, const Tensors& inputs);
  at::Tensor replay_and_compare(Graph& graph, const Tensors& inputs, const StepFunction& function);
  Gradients gradients_of(const Recording* recording) const;

  DataParallel& parallel_;
  const CurrentSlices& slices_;
  c10::Device device_;
  std::int64_t calls_ = 0;
  std::int64_t calls_since_replay_ = 0;
  const char* why_eager_ = "its arguments or another rank's have kept changing their shapes";
  bool has_given_up_ = false;
  Key latest_key_;
  int calls_with_latest_key_ = 0;

  std::unique_ptr<Recording> reference_;  // Traced or captured.
  Key key_of_reference_;
  bool is_repeatable_ = false;  // A second trace was like the reference.
  std::unique_ptr<Graph> graph_;
};

}  // namespace ddplaunch::detail
