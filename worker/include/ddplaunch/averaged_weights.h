#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/module_ref.h>

#include <memory>
#include <string>
#include <vector>

namespace ddplaunch {
namespace detail {
struct Trackable;

struct Averages {
  struct OfParameter {
    std::string name;
    at::Tensor parameter;
    at::Tensor average;
    at::Tensor trained{};  // Holds the parameter's own values while the average is applied.
  };

  std::vector<OfParameter> all;
  bool is_applied = false;
};
}  // namespace detail

// A moving average of a module's parameters (EMA or SWA), in any mode. A rank keeps only its shard
// of a Sharded block's average. No call communicates, but every rank must make the same ones.
class DDPLAUNCH_API AveragedWeights {
 public:
  // While it lives, the module has the averaged weights.
  class DDPLAUNCH_API Applied {
   public:
    Applied(const Applied&) = delete;
    Applied& operator=(const Applied&) = delete;
    ~Applied();

   private:
    friend class AveragedWeights;
    explicit Applied(std::shared_ptr<detail::Averages> averages);

    std::shared_ptr<detail::Averages> averages_;
  };

  // Starts from the module's current weights, so call it after Context::replicate.
  explicit AveragedWeights(detail::ModuleRef module);
  AveragedWeights(AveragedWeights&&) = default;
  AveragedWeights& operator=(AveragedWeights&&) = default;

  // average = decay * average + (1 - decay) * weight.
  void update(double decay);
  [[nodiscard]] Applied apply();

 private:
  friend struct detail::Trackable;

  std::shared_ptr<detail::Averages> averages_;
};

}  // namespace ddplaunch
