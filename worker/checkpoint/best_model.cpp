// The part of Checkpointer that keeps the best model.

#include "common/log.h"
#include "worker/checkpoint/checkpointer.h"
#include "worker/comm/collectives.h"

namespace ddplaunch::detail {
namespace {

constexpr const char* kBestIsMaxKey = "ddplaunch/best_is_max";

// Equal values are their own mean, which a sum would round.
double mean_of_ranks(const Group& group, double value) {
  const at::Tensor all = at::stack(all_gather(group, tensor_of_number(value)));
  return (all.eq(all[0]).all().item<bool>() ? all[0] : all.mean()).item<double>();
}

}  // namespace

void Checkpointer::recall_best(Best goal) {
  if (!goal_) {
    goal_ = goal;
    if (auto found = finder_.newest_whole(proto::Series::kBest)) {
      Restoration stored(std::move(found->tensors));
      best_.on_disk = {.value = stored.number<double>(kBestKey).value_or(0),
                       .step = stored.number<std::int64_t>(kStepKey).value_or(0)};
      goal_ = stored.number<bool>(kBestIsMaxKey).value_or(false) ? Best::kMax : Best::kMin;
    } else {
      best_.so_far.reset();  // Its weights are gone, so the next value is worth saving.
    }
  }
  if (goal_ == goal) return;
  throw Error(kExitUsage,
              "the best in {} is the {} value, but save_if_best now asks for the other. Keep to "
              "one, or choose another directory.",
              directory_.string(), goal_ == Best::kMax ? "highest" : "lowest");
}

bool Checkpointer::save_if_best(double value, Best goal, std::int64_t step) {
  require_fit_to_save();
  Contents contents = tracked_.collect(Tracked::Scope::kModules);
  if (contents.shared.empty() && contents.own.empty()) {
    throw Error(kExitUsage, "save_if_best saves modules, but none is tracked. Track one first.");
  }
  recall_best(goal);
  const double mean = mean_of_ranks(group_, value);
  const BestRecord::Verdict verdict = best_.judge(mean, goal, step);
  if (verdict.must_be_saved) {
    contents.shared.insert(contents.shared.end(),
                           {{kStepKey, tensor_of_number(step)},
                            {kBestKey, tensor_of_number(mean)},
                            {kBestIsMaxKey, tensor_of_number(goal == Best::kMax)}});
    write(contents, step, mean, {});
  }
  return verdict.is_best;
}

bool Checkpointer::restore_best() {
  auto found = find_or_fail(proto::Series::kBest);
  if (!found) return false;
  Restoration restoration(std::move(found->tensors));
  const auto step = restoration.number<std::int64_t>(kStepKey).value_or(0);
  const auto value = restoration.number<double>(kBestKey).value_or(0);
  tracked_.plan(Tracked::Scope::kModules, found->rank_is_new, restoration);
  overwrite(restoration, found->path);
  if (group_.rank() == 0) {
    log_info(fmt::format("restored the modules of {}, with {:g} at step {}.", found->path.string(),
                         value, step));
  }
  return true;
}

}  // namespace ddplaunch::detail
