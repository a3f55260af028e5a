#pragma once

#include <ddplaunch/detail/export.h>
#include <ddplaunch/options.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <vector>

namespace ddplaunch {
namespace detail {
class PeakRatesState;
}  // namespace detail

// Raises each group's learning rate in a line from 0 to its peak, and then lets it decay. Call
// step() after each step of the optimizer. Checkpoints can track it.
class DDPLAUNCH_API WarmupLR : public torch::optim::LRScheduler {
 public:
  // Takes the groups' current rates as their peaks, and sets the rates of the first step.
  WarmupLR(torch::optim::Optimizer& optimizer, const WarmupOptions& options);

 protected:
  std::vector<double> get_lrs() override;

 private:
  friend class detail::PeakRatesState;

  WarmupOptions options_;
  std::vector<double> peak_rates_;  // One for each parameter group.
};

}  // namespace ddplaunch
