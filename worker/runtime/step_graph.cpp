#include "worker/runtime/step_graph.h"

#include <ATen/autocast_mode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "common/log.h"
#include "worker/capture/replay_check.h"
#include "worker/device/device.h"

namespace ddplaunch::detail {
namespace {

// So often, a call runs eagerly and is traced again. That finds a number that has changed.
constexpr std::int64_t kCallsBetweenTraces = 100;
constexpr int kCallsBeforeOtherShapesWin = 20;
constexpr int kCheckedReplays = 2;

// Changes if the trainer freezes or replaces a parameter, or calls train() or eval().
std::vector<std::uintptr_t> state_of_replicas(const std::vector<Replica*>& replicas) {
  std::vector<std::uintptr_t> state;
  for (const Replica* replica : replicas) {
    state.push_back(replica->training_modes());
    for (const Parameter& parameter : replica->parameters()) {
      state.push_back(reinterpret_cast<std::uintptr_t>(parameter.tensor().const_data_ptr()));
      state.push_back(parameter.tensor().requires_grad() ? 1 : 0);
    }
  }
  return state;
}

std::vector<double> learning_rates_of(const Recording* recording) {
  std::vector<double> rates;
  if (recording == nullptr) return rates;
  for (const auto& read : recording->learning_rates) rates.push_back(read());
  return rates;
}

// The rate of one of LibTorch's own optimizers would be a constant of the graph.
void require_own_optimizer(Recording& recording, const std::vector<Replica*>& replicas) {
  if (!recording.learning_rates.empty()) return;
  for (const at::Tensor& written : recording.trace().written_outside()) {
    for (const Replica* replica : replicas) {
      for (const Parameter& parameter : replica->parameters()) {
        if (!written.is_alias_of(parameter.tensor())) continue;
        throw cannot_capture(
            fmt::format("it changes {} without one of ddplaunch's optimizers",
                        parameter.full_name()),
            "Use ddplaunch::AdamW, Adam or SGD, or take the optimizer's step after the function.");
      }
    }
  }
}

// Autograd adds to .grad() on the stream that was current when the parameter's node was made.
void accumulate_on_current_stream(const std::vector<Replica*>& replicas) {
  for (const Replica* replica : replicas) {
    for (const Parameter& parameter : replica->parameters()) {
      move_accumulator_to_current_stream(parameter.tensor());
    }
  }
}

void place_inputs(Tensors& inputs, c10::Device device) {
  for (at::Tensor& input : inputs) {
    if (!input.defined() || input.requires_grad() || input.layout() != at::kStrided) {
      throw cannot_capture("an argument is undefined, is sparse or requires a gradient",
                           "Pass dense tensors of data.");
    }
    if (input.device() == device) continue;
    input = input.is_cpu() ? at::empty_like(input, input.options().pinned_memory(true))
                                 .copy_(input)
                                 .to(device, /*non_blocking=*/true)
                           : input.to(device);
  }
}

void set_gradients(const std::vector<std::pair<at::Tensor, at::Tensor>>& gradients) {
  for (const auto& [parameter, gradient] : gradients) parameter.mutable_grad() = gradient;
}

}  // namespace

at::Tensor run_captured(StepGraph& graph, std::vector<at::Tensor> inputs,
                        const StepFunction& function) {
  return graph.run(std::move(inputs), function);
}

at::Tensor StepGraph::run(Tensors inputs, const StepFunction& function) {
  refuse_in_captured_step("it calls another captured step", "Call them one after the other.");
  adopt_thread(device_);
  place_inputs(inputs, device_);
  const Key key = key_of(inputs);
  follow_changes(key);
  ++calls_;
  if (device_.is_cpu()) return run_eagerly(key, inputs, function);

  const bool is_ready = is_repeatable_ && key == key_of_reference_ && !has_given_up_ &&
                        calls_ % kCallsBetweenTraces != 0 &&
                        !(slices_.latest && slices_.latest->is_dummy);
  const std::vector<std::int64_t> ranks =
      parallel_.agree({is_ready ? 1 : 0, graph_ ? 1 : 0}, "a captured step");
  if (ranks[0] < parallel_.group().size()) {
    if (++calls_since_replay_ == kCallsBetweenTraces && parallel_.group().rank() == 0) {
      log_warning(fmt::format("a captured step has run eagerly {} times in a row, because {}.",
                              kCallsBetweenTraces, why_eager_));
    }
    return run_eagerly(key, inputs, function);
  }
  calls_since_replay_ = 0;
  if (ranks[1] < parallel_.group().size()) capture(inputs, function);
  if (!graph_) return run_eagerly(key, inputs, function);
  if (graph_->checked_replays == kCheckedReplays) return replay(*graph_, inputs);
  return replay_and_compare(*graph_, inputs, function);
}

void StepGraph::forget() {
  graph_.reset();
  reference_.reset();
  is_repeatable_ = false;
}

StepGraph::Key StepGraph::key_of(const Tensors& inputs) const {
  const bool casts = at::autocast::is_autocast_enabled(device_.type());
  Key key{at::GradMode::is_enabled() ? 1 : 0,
          casts ? static_cast<std::int64_t>(at::autocast::get_autocast_dtype(device_.type())) : -1,
          slices_.latest ? static_cast<std::int64_t>(slices_.latest->samples) : -1};
  for (const at::Tensor& input : inputs) {
    key.insert(key.end(), {input.dim(), static_cast<std::int64_t>(input.scalar_type())});
    key.insert(key.end(), input.sizes().begin(), input.sizes().end());
    key.insert(key.end(), input.strides().begin(), input.strides().end());
  }
  return key;
}

void StepGraph::follow_changes(const Key& key) {
  calls_with_latest_key_ = std::exchange(latest_key_, key) == key ? calls_with_latest_key_ + 1 : 1;
  if (!reference_) return;
  const char* change = reference_->find_change();
  if (change != nullptr) why_eager_ = change;
  const bool has_new_shapes =
      key != key_of_reference_ && calls_with_latest_key_ >= kCallsBeforeOtherShapesWin;
  if (change == nullptr && !has_new_shapes) return;
  forget();
  calls_with_latest_key_ = 1;  // The first call may fill caches, and so is not traced.
}

at::Tensor StepGraph::run_function(Recording& recording, const Tensors& inputs,
                                   const StepFunction& function) const {
  for (const at::Tensor& input : inputs) recording.trace().add_own(input);
  const std::vector<double> rates = learning_rates_of(reference_.get());
  at::autocast::clear_cache();  // A graph must make its own casts.
  at::Tensor result;
  recording.run([&] { result = function(inputs); });
  at::autocast::clear_cache();
  if (rates != learning_rates_of(reference_.get())) {
    throw cannot_capture("it changes a learning rate", "Set the rate before the call.");
  }
  if (std::ranges::any_of(parallel_.replicas(), &Replica::has_local_gradients)) {
    throw cannot_capture("it ends with gradients that are not reduced",
                         "Put all micro-batches of a step into one call.");
  }
  require_own_optimizer(recording, parallel_.replicas());
  return result.defined() ? result.detach() : result;
}

at::Tensor StepGraph::run_eagerly(const Key& key, const Tensors& inputs,
                                  const StepFunction& function) {
  const bool is_due = !is_repeatable_ || calls_ % kCallsBetweenTraces == 0;
  const bool traces = reference_ ? key == key_of_reference_ && is_due : calls_with_latest_key_ > 1;
  auto recording = std::make_unique<Recording>(
      traces ? Recording::Kind::kTraced : Recording::Kind::kEager, device_);
  at::Tensor result = run_function(*recording, inputs, function);
  if (traces && !reference_) {
    adopt(std::move(recording), key);
  } else if (traces) {
    require_like_reference(*recording);
    if (!std::exchange(is_repeatable_, true)) adopt(std::move(recording), key);
  }
  return result;
}

void StepGraph::adopt(std::unique_ptr<Recording> recording, const Key& key) {
  recording->add_guard(
      "the trainer has kept freezing parameters, or calling train() or eval()",
      [&replicas = parallel_.replicas(), state = state_of_replicas(parallel_.replicas())] {
        return state == state_of_replicas(replicas);
      });
  // Before that, such a tensor must be named as a mistake.
  if (is_repeatable_) {
    recording->add_guard("the trainer has kept replacing a tensor that it reads",
                         [&trace = recording->trace()] { return trace.outside_tensors_live(); });
  }
  reference_ = std::move(recording);
  key_of_reference_ = key;
}

void StepGraph::require_like_reference(Recording& recording) const {
  const auto difference = recording.trace().difference_from(reference_->trace());
  if (!difference) return;
  throw cannot_capture(
      *difference,
      fmt::format("{}Pass what changes as a tensor argument, or change a tensor in place.",
                  graph_ ? fmt::format("Up to {} replays have missed that change. ",
                                       kCallsBetweenTraces - 1)
                         : ""));
}

StepGraph::Gradients StepGraph::gradients_of(const Recording* recording) const {
  Gradients gradients;
  for (const Replica* replica : parallel_.replicas()) {
    if (recording != nullptr && !recording->replicas.contains(replica)) continue;
    for (const Parameter& parameter : replica->parameters()) {
      gradients.emplace_back(parameter.tensor(), parameter.tensor().grad());
    }
  }
  return gradients;
}

void StepGraph::capture(const Tensors& inputs, const StepFunction& function) {
  const ProcessGroup& group = parallel_.group();
  graph_.reset();
  auto graph = std::make_unique<Graph>(DeviceGraph::make(device_));
  if (!graph->on_device || group.devices().size() > 1 ||
      (device_.is_cuda() && group.backend_kind() != BackendKind::kNccl)) {
    has_given_up_ = true;
    why_eager_ = "a graph needs NCCL, and one GPU for each rank";
    return;
  }
  // With their values, as a device may run the kernels that it captures, and an index must be
  // valid.
  for (const at::Tensor& input : inputs) graph->inputs.push_back(input.clone());
  auto recording =
      std::make_unique<Recording>(Recording::Kind::kCapture, device_, reference_->numbers().size());
  synchronize(device_);
  const auto at_exit = c10::make_scope_exit([&, earlier = gradients_of(nullptr)] {
    accumulate_on_current_stream(parallel_.replicas());
    set_gradients(earlier);
  });
  try {
    const c10::StreamGuard side_stream(new_side_stream(device_));
    accumulate_on_current_stream(parallel_.replicas());
    graph->on_device->capture(
        [&] { graph->result = run_function(*recording, graph->inputs, function); });
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw cannot_capture(
        fmt::format("the capture has failed at {}", recording->trace().latest_call()),
        fmt::format("Move that call out of the function. {}", error.what_without_backtrace()));
  }
  require_like_reference(*recording);
  graph->gradients = gradients_of(recording.get());
  adopt(std::move(recording), key_of_reference_);
  graph_ = std::move(graph);
}

at::Tensor StepGraph::replay(Graph& graph, const Tensors& inputs) {
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    graph.inputs[index].copy_(inputs[index]);
  }
  reference_->begin_replay();
  reference_->upload_numbers(reference_->numbers());
  parallel_.group().communicate("a captured step's replay", device_,
                                [&](Backend&, const auto&) { graph.on_device->replay(); });
  set_gradients(graph.gradients);
  reference_->end_replay();
  return graph.result.defined() ? graph.result.clone() : graph.result;
}

at::Tensor StepGraph::replay_and_compare(Graph& graph, const Tensors& inputs,
                                         const StepFunction& function) {
  NamedState state = reference_->state;
  for (const at::Tensor& written : reference_->trace().written_outside()) {
    state["a tensor that it changes in place"].push_back(written);
  }
  for (const Replica* replica : parallel_.replicas()) {
    for (const NamedTensor& buffer : replica->buffers()) {
      if (buffer.tensor.device() != device_ || buffer.tensor.layout() != at::kStrided) continue;
      state[fmt::format("buffer '{}'", buffer.name())].push_back(buffer.tensor);
    }
  }
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    graph.inputs[index].copy_(inputs[index]);
  }
  Recording eager(Recording::Kind::kEager, device_);
  at::Tensor result;
  const auto different = compare_with_eager(
      state, at::globalContext().defaultGenerator(device_),
      [&] { return result = run_function(eager, inputs, function); },
      [&] {
        reference_->upload_numbers(eager.numbers());
        graph.on_device->replay();
        return graph.result;
      });
  ++graph.checked_replays;
  if (!different) return result;
  has_given_up_ = true;
  why_eager_ = "a replay has differed from an eager step";
  log_warning(fmt::format(
      "on rank {}, a replay of a captured step has differed from an eager step in {}. The eager "
      "step counts, and all later steps run eagerly. Please report this.",
      parallel_.group().rank(), *different));
  return result;
}

}  // namespace ddplaunch::detail
