#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

// LibTorch's schedulers cannot save their state, and keep it in members that are not public.
namespace ddplaunch {

inline unsigned& step_count_of(torch::optim::LRScheduler& scheduler) {
  struct Derived : torch::optim::LRScheduler {
    static constexpr auto member() { return &Derived::step_count_; }
  };
  return scheduler.*Derived::member();
}

struct PlateauState {
  float& best;
  int& bad_epochs;
  int& cooldown_left;
  int& last_epoch;
};

using PlateauScheduler = torch::optim::ReduceLROnPlateauScheduler;
PlateauState state_within(PlateauScheduler& scheduler);

// C++ allows an explicit instantiation to name private members. Include this file only once.
template <auto... kMembers>
struct PlateauMembers {
  friend PlateauState state_within(PlateauScheduler& scheduler) { return {scheduler.*kMembers...}; }
};
template struct PlateauMembers<&PlateauScheduler::best, &PlateauScheduler::num_bad_epochs,
                               &PlateauScheduler::cooldown_counter, &PlateauScheduler::last_epoch>;

}  // namespace ddplaunch
