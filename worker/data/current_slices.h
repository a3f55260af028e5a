#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ddplaunch {

// What a rank has of the batch that the trainer is working on.
struct Slice {
  std::size_t samples = 0;
  std::size_t global_samples = 0;
  bool is_dummy = false;
  bool was_measured = false;  // The trainer has called Loader::slice_size().

  // Throws Error for a dummy batch that the trainer must have taken for a real one.
  void require_noticed() const;
};

// The slices of all loaders that are in the middle of a pass.
class CurrentSlices {
 public:
  void add_pass(std::weak_ptr<const Slice> slice);
  // Whether the trainer is working on a dummy batch. Throws Error if two loaders disagree.
  bool is_dummy() const;
  // Call it for a backward whose weight is not 0.
  void require_dummies_noticed() const;

  // The slice that a loader or ctx.scatter has given out last, until the end of its step.
  std::optional<Slice> latest;
  // What to add to an error from the trainer's model, if that slice may have caused it.
  std::string advice_for(std::string_view error) const;

 private:
  std::vector<std::weak_ptr<const Slice>> passes_;
};

}  // namespace ddplaunch
