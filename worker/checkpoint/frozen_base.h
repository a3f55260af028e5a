#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/checkpoint/tracked.h"

namespace ddplaunch {

// The values with which the frozen parameters start a run, known by their digests. A resumed run
// starts with the same values, so a checkpoint may leave out a parameter that still has them.
class FrozenBase {
 public:
  FrozenBase(const ProcessGroup& group, const StatusReporter& status, ParameterRegistry& registry)
      : group_(group), status_(status), registry_(registry) {}

  // Takes the current values of the frozen ones as their base. A base that is final stays.
  void take(const Tensors& parameters);
  // Call it when the run starts. A parameter that changes after that is saved.
  void make_final() { is_final_ = true; }

  // Collective. Replaces the entries that the base can give back with records of their digests.
  // Returns how many those are, over all ranks.
  std::int64_t leave_out_of(StateDict& state);

  // Collective. Has a line for each parameter that lacks the values that the checkpoint expects.
  std::vector<std::string> list_differences(const std::vector<LoadPlan::Frozen>& expected);

 private:
  // It changes when a parameter is written to, and needs no copy to the host. A write through
  // data() changes no version, so it has a checksum of all values. That is blind to their order and
  // to an even number of sign changes, so it has a sample of them too.
  struct Stamp {
    std::int64_t version = 0;
    const void* memory = nullptr;
    int checksum = 0;
    std::string sample;

    bool operator==(const Stamp&) const = default;
  };
  // The digests are those of this rank's values.
  struct Known {
    WeakTensor parameter;
    std::optional<Stamp> stamp{};
    std::uint64_t digest_at_stamp = 0;
    std::optional<std::uint64_t> digest_of_base{};
    bool was_taken = false;
  };

  static Stamp stamp_of(const at::Tensor& parameter);
  Known& known(const at::Tensor& parameter);
  bool is_untrained(const at::Tensor& parameter) const;
  std::uint64_t current_digest(const at::Tensor& parameter);
  std::optional<std::uint64_t> digest_if_in_base(const Entry& entry);

  const ProcessGroup& group_;
  const StatusReporter& status_;
  ParameterRegistry& registry_;
  std::unordered_map<TensorId, Known> known_;
  bool is_final_ = false;
};

}  // namespace ddplaunch
