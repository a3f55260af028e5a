#pragma once

#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/trackable.h>
#include <ddplaunch/options.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace ddplaunch {
class StepController;
namespace detail {
class Checkpointer;
}  // namespace detail

// A directory of checkpoints, and the state that goes into them. Made by Context::checkpoints.
// While this object lives, Context::step saves when the options, a signal or the launcher ask for
// that. Tracked objects must not move meanwhile. The step count and generators are always saved.
class DDPLAUNCH_API Checkpoints {
 public:
  using Save = std::function<std::string()>;
  using Load = std::function<void(const std::string&)>;

  Checkpoints(StepController& controller, std::shared_ptr<detail::Checkpointer> checkpointer)
      : controller_(&controller), checkpointer_(std::move(checkpointer)) {}
  Checkpoints(Checkpoints&&) = default;
  Checkpoints& operator=(Checkpoints&&) = default;

  // For state that is the same on all ranks: a module, a loader, a loss scaler, a scheduler,
  // AveragedWeights, a tensor, a number, a string, or an optimizer whose parameters are tracked
  // already. Throws if it cannot be saved.
  Checkpoints& track(std::string_view name, const detail::Trackable& state);
  // For anything else. `load` gets the bytes that `save` returned.
  Checkpoints& track(std::string_view name, Save save, Load load);
  // The same, for state of which each rank has its own.
  Checkpoints& track_per_rank(std::string_view name, const detail::Trackable& state);
  Checkpoints& track_per_rank(std::string_view name, Save save, Load load);

  // Collective. Loads the newest intact checkpoint into the tracked objects. Returns false if there
  // is none. Throws, and changes nothing, if all are damaged, if names or shapes differ, or if a
  // frozen parameter that it leaves out has other values.
  bool restore();
  // Collective. Copies the state to the host, and writes it in the background. If the write fails,
  // the next step() or collective call of this class throws, or else the job fails at its end.
  void save();
  // Collective. Returns when the latest save is on disk.
  void wait();

  // Collective. Returns whether the ranks' mean of `value` is the best so far, which NaN never is.
  // If it is, the modules are saved separately from the other checkpoints.
  bool save_if_best(double value, Best goal);
  // Collective. Loads those modules, and nothing else. Returns false if there is no best yet.
  bool restore_best();

 private:
  detail::Checkpointer& checkpointer() const;

  StepController* controller_;
  std::shared_ptr<detail::Checkpointer> checkpointer_;
};

}  // namespace ddplaunch
