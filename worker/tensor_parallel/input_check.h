#pragma once

#include <cstdint>
#include <string_view>

#include "worker/comm/process_group.h"

namespace ddplaunch {

// Checks that the ranks of a tensor group have the same values at one place in the model. If they
// did not, the parts of a layer would add up to something that no single process computes.
class InputCheck {
 public:
  // Collective. It compares a sample at its first and tenth call and at every hundredth, and then
  // waits for the device. Throws Error on all of the group's ranks, with `what` as the subject.
  void run(const ProcessGroup& group, const at::Tensor& tensor, std::string_view what);

 private:
  std::int64_t calls_ = 0;
};

}  // namespace ddplaunch
