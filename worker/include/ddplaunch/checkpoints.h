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
namespace detail {
struct Services;
class Checkpointer;
}  // namespace detail

// A directory of checkpoints, and the state that goes into them. Made by Context::checkpoints.
//
// While this lives, Context::step saves when the options, a signal or the launcher ask it to. What
// it tracks must stay where it is for as long. The step count and generators are saved unasked.
class DDPLAUNCH_API Checkpoints {
 public:
  using Save = std::function<std::string()>;
  using Load = std::function<void(const std::string&)>;

  Checkpoints(detail::Services& services, std::shared_ptr<detail::Checkpointer> checkpointer)
      : services_(&services), checkpointer_(std::move(checkpointer)) {}
  Checkpoints(Checkpoints&&) = default;
  Checkpoints& operator=(Checkpoints&&) = default;

  // For state that is the same on all ranks: a module, a loader, a loss scaler, a tensor, a number,
  // a string, or an optimizer whose parameters are tracked already. Throws if it cannot be saved.
  Checkpoints& track(std::string_view name, const detail::Trackable& state);
  // For anything else. `load` gets the bytes that `save` returned.
  Checkpoints& track(std::string_view name, Save save, Load load);
  // The same, for state of which each rank has its own.
  Checkpoints& track_per_rank(std::string_view name, const detail::Trackable& state);
  Checkpoints& track_per_rank(std::string_view name, Save save, Load load);

  // Collective. Writes the newest whole checkpoint into what is tracked, in place. False if there
  // is none yet. Throws, with nothing changed, if all are damaged or names or shapes differ.
  bool restore();
  // Collective. Copies the state to the host, and writes it in the background. A write that fails
  // is thrown by the next step() or collective call here, or fails the job at its end.
  void save();
  // Collective. Returns when the latest save is on disk.
  void wait();

  // Collective. Whether the ranks' mean of `value` is the best so far, which NaN never is. The
  // modules are then saved, apart from the other checkpoints.
  bool save_if_best(double value, Best goal);
  // Collective. Puts those modules back, and nothing else. False if there is no best yet.
  bool restore_best();

 private:
  detail::Checkpointer& checkpointer() const;

  detail::Services* services_;
  std::shared_ptr<detail::Checkpointer> checkpointer_;
};

}  // namespace ddplaunch
