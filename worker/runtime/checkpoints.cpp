#include <ddplaunch/checkpoints.h>

#include "worker/device/device.h"
#include "worker/runtime/step_controller.h"

namespace ddplaunch {
namespace {

detail::Trackable from_callbacks(std::string_view name, Checkpoints::Save save,
                                 Checkpoints::Load load) {
  if (!save || !load) throw Error(kExitUsage, "cannot track '{}': a function is empty.", name);
  return detail::Trackable(detail::Accessors<std::string>{std::move(save), std::move(load)});
}

}  // namespace

detail::Checkpointer& Checkpoints::checkpointer() const {
  if (!checkpointer_) throw Error("this Checkpoints has been moved from. Use the new one.");
  adopt_thread(checkpointer_->device());
  return *checkpointer_;
}

Checkpoints& Checkpoints::track(std::string_view name, const detail::Trackable& state) {
  checkpointer().track(std::string(name), state, /*per_rank=*/false);
  return *this;
}

Checkpoints& Checkpoints::track(std::string_view name, Save save, Load load) {
  return track(name, from_callbacks(name, std::move(save), std::move(load)));
}

Checkpoints& Checkpoints::track_per_rank(std::string_view name, const detail::Trackable& state) {
  checkpointer().track(std::string(name), state, /*per_rank=*/true);
  return *this;
}

Checkpoints& Checkpoints::track_per_rank(std::string_view name, Save save, Load load) {
  return track_per_rank(name, from_callbacks(name, std::move(save), std::move(load)));
}

bool Checkpoints::restore() {
  const auto step = checkpointer().restore();
  if (step) controller_->resume_at(*step, checkpointer().options().read_only);
  return step.has_value();
}

void Checkpoints::save() {
  const PhaseTimer::Scope scope(controller_->timer(), PhaseTimer::kSaving);
  checkpointer().save(controller_->steps());
}

void Checkpoints::wait() {
  const PhaseTimer::Scope scope(controller_->timer(), PhaseTimer::kSaving);
  checkpointer().wait();
}

bool Checkpoints::save_if_best(double value, Best goal) {
  const PhaseTimer::Scope scope(controller_->timer(), PhaseTimer::kSaving);
  return checkpointer().save_if_best(value, goal, controller_->steps());
}

bool Checkpoints::restore_best() { return checkpointer().restore_best(); }

}  // namespace ddplaunch
