#include <ddplaunch/warmup_lr.h>

#include <cmath>
#include <numbers>

#include "common/error.h"

namespace ddplaunch {
namespace {

// The fraction of the peak rate, for the step that follows `steps_done` others.
double fraction_of_peak(std::int64_t steps_done, const WarmupOptions& options) {
  if (steps_done < options.warmup_steps) {
    return static_cast<double>(steps_done) / static_cast<double>(options.warmup_steps);
  }
  if (steps_done >= options.total_steps) return options.final_fraction;
  const auto length = static_cast<double>(options.total_steps - options.warmup_steps);
  const double done = static_cast<double>(steps_done - options.warmup_steps) / length;
  const double left = options.decay == Decay::kCosine
                          ? (1 + std::cos(std::numbers::pi * done)) / 2
                          : static_cast<double>(options.total_steps - steps_done) / length;
  return options.final_fraction + (1 - options.final_fraction) * left;
}

}  // namespace

WarmupLR::WarmupLR(torch::optim::Optimizer& optimizer, const WarmupOptions& options)
    : LRScheduler(optimizer), options_(options), peak_rates_(get_current_lrs()) {
  if (options.total_steps < 1 || options.warmup_steps < 0 ||
      options.warmup_steps > options.total_steps) {
    throw Error(kExitUsage,
                "WarmupLR got warmup_steps = {} and total_steps = {}. Set total_steps to the "
                "length of the whole run, which includes the warm-up.",
                options.warmup_steps, options.total_steps);
  }
  if (std::isnan(options.final_fraction) || options.final_fraction < 0 ||
      options.final_fraction > 1) {
    throw Error(kExitUsage, "WarmupLR got final_fraction = {}. Give a number from 0 to 1.",
                options.final_fraction);
  }
  for (auto& group : optimizer.param_groups()) {
    group.options().set_lr(group.options().get_lr() * fraction_of_peak(0, options));
  }
}

// LRScheduler::step counts the step only after this call.
std::vector<double> WarmupLR::get_lrs() {
  std::vector<double> rates = get_current_lrs();
  // A group that has been added since the last call still has its peak rate.
  while (peak_rates_.size() < rates.size()) peak_rates_.push_back(rates[peak_rates_.size()]);
  const double fraction = fraction_of_peak(std::int64_t{step_count_} + 1, options_);
  for (std::size_t group = 0; group < rates.size(); ++group) {
    rates[group] = peak_rates_[group] * fraction;
  }
  return rates;
}

}  // namespace ddplaunch
