#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "worker/device/transfers.h"
#include "worker/parallel/finite_check.h"
#include "worker/parallel/random_streams.h"

namespace ddplaunch {

// Requests to save or to stop. They are summed in each backward's handshake, so that ctx.step
// usually needs no collective of its own.
struct ControlFlags {
  using Values = std::array<std::int64_t, 5>;

  std::function<Values()> read;  // Set on all ranks or on none.
  std::optional<Values> totals;  // From the latest handshake.
  std::int64_t times_served = 0;
};

// The ranks' small all-reduce before a backward. Besides the caller's counts, it compares the
// ranks' calls and generators, and sums the control flags.
class Handshake {
 public:
  // What should be equal on all ranks in one backward.
  struct Facts {
    std::int64_t collective_nodes = 0;  // Both are digests.
    std::int64_t places_of_gradients = 0;
    bool has_scale_on_device = false;
    double weight = 0;  // This one only within a tensor group.
  };
  struct Result {
    std::vector<std::int64_t> totals;
    bool have_same_nodes;
    bool have_same_places;
    bool has_found_non_finite;
  };

  Handshake(const World& world, RandomStreams& random, ControlFlags& control,
            FiniteCheck& finite_check)
      : world_(world), random_(random), control_(control), finite_check_(finite_check) {}

  // Collective.
  Result run(std::vector<std::int64_t> counts, const Facts& facts, const char* caller);

  // The form that does not block. The caller sums the result of begin() over the ranks on the
  // device, and passes that to end(), which returns the result of an earlier handshake.
  std::vector<double> begin(const Facts& facts);
  std::optional<Result> end(const at::Tensor& sums);

 private:
  struct Pending {
    std::vector<std::int64_t> own;
    std::int64_t times_served;
    std::optional<Download> sums{};
  };

  std::vector<std::int64_t> own_signals(const Facts& facts);
  Result check(const std::vector<std::int64_t>& own, std::span<const std::int64_t> sums);

  const World& world_;
  const ProcessGroup& group_ = world_.group();
  RandomStreams& random_;
  ControlFlags& control_;
  FiniteCheck& finite_check_;
  std::deque<Pending> pending_;
};

}  // namespace ddplaunch
