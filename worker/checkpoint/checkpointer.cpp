#include "worker/checkpoint/checkpointer.h"

#include <ddplaunch/failure.h>
#include <fmt/ranges.h>

#include <ctime>
#include <utility>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/device/device.h"

namespace ddplaunch::detail {
namespace {

using proto::Series;
using Scope = Tracked::Scope;

constexpr const char* kBestIsMaxKey = "ddplaunch/best_is_max";

// If all values are equal, return that value: a sum would round it.
double mean_of_ranks(const ProcessGroup& group, double value) {
  const at::Tensor all = at::stack(all_gather(group, tensor_of_number(value)));
  return (all.eq(all[0]).all().item<bool>() ? all[0] : all.mean()).item<double>();
}

// Collective.
CheckpointOptions checked(const ProcessGroup& group, const std::filesystem::path& directory,
                          const CheckpointOptions& options) {
  if (directory.empty() || options.every_steps < 0 || options.interval.count() < 0 ||
      options.keep < 1) {
    throw Error(
        kExitUsage,
        "ctx.checkpoints got the directory '{}', every_steps = {}, interval = {}ms and keep "
        "= {}. Name a directory, give no negative number, and keep at least 1.",
        directory.string(), options.every_steps, options.interval.count(), options.keep);
  }
  require_same_as_main(group,
                       {fmt::format("every_steps = {}", options.every_steps),
                        fmt::format("read_only = {}", options.read_only),
                        fmt::format("trained_only = {}", options.trained_only)},
                       "ctx.checkpoints", "Give every rank the same options.");
  return options;
}

// An earlier release can open a checkpoint that uses nothing newer.
std::int64_t lowest_version_for(const RankFiles& files, std::int64_t frozen) {
  if (files.has_partitions) return proto::kVersionWithPartitions;
  if (frozen > 0) return proto::kVersionWithFrozen;
  return files.has_shards ? proto::kVersionWithShards : 1;
}

}  // namespace

Checkpointer::Checkpointer(const World& world, const StatusReporter& status,
                           ParameterRegistry& registry, RandomStreams& random,
                           FiniteCheck& finite_check, Snapshots& snapshots,
                           const std::filesystem::path& directory, const CheckpointOptions& options)
    : group_(world.group()),
      status_(status),
      registry_(registry),
      random_(random),
      finite_check_(finite_check),
      snapshots_(snapshots),
      options_(checked(group_, directory, options)),
      tracked_(registry),
      base_(group_, status, registry),
      store_(group_, world.info(), status, directory, options.read_only),
      awaits_restore_(!options.read_only && !store_.is_empty()) {}

void Checkpointer::track(const std::string& name, const Trackable& what, bool per_rank) {
  if (untracked_names_.contains(name)) {
    throw Error(kExitUsage,
                "'{}' is tracked after restore(), and so has not got what the checkpoint holds "
                "for it. Track everything first.",
                name);
  }
  tracked_.add(name, what, per_rank);
  take_base();
}

void Checkpointer::take_base() {
  if (options_.trained_only && writer()) base_.take(tracked_.parameters());
}

void Checkpointer::wait() const {
  if (writer()) writer()->wait();
}

std::optional<FoundCheckpoint> Checkpointer::find_or_fail(Series series) {
  wait();
  take_base();  // The trainer may have loaded or frozen it since it called track.
  auto found = store_.newest_intact(series);
  if (found || !store_.has_found_damage(series)) return found;
  throw PermanentFailure(fmt::format(
      "no {}checkpoint in {} is whole. ddplaunch inspect says what is wrong with each. Bring one "
      "back from a backup, or move them away to start afresh.",
      series == Series::kBest ? "best " : "", store_.directory().string()));
}

// Of two with the same step, the one on disk may be later, as the trainer can call save() after it.
std::optional<FoundCheckpoint> Checkpointer::find_newest_step() {
  auto snapshot = writer() ? snapshots_.find(store_.directory()) : std::nullopt;
  if (!snapshot) return find_or_fail(Series::kSteps);
  wait();
  take_base();
  auto on_disk = store_.newest_intact(Series::kSteps, snapshot->step);
  if (on_disk) return on_disk;
  last_save -= snapshot->since_save;
  return snapshot;
}

void Checkpointer::overwrite(LoadPlan& load_plan, const std::filesystem::path& checkpoint) {
  const auto misfit = first_error(group_, [&] {
    if (load_plan.problems().empty()) return;
    throw Error(
        "{} does not fit what rank {} tracks, so nothing was restored. Build and track what was "
        "saved, or choose another directory and take the weights with load_weights.{}",
        checkpoint.string(), group_.rank(), list_problems(load_plan.problems()));
  });
  if (misfit) throw PermanentFailure(misfit->what());
  const std::vector<std::string> differences = base_.list_differences(load_plan.frozen());
  const auto wrong_base = first_error(group_, [&] {
    if (differences.empty()) return;
    throw Error(
        "{} leaves out frozen parameters, and rank {} has other values for them, so nothing was "
        "restored. First load the base weights with which that run started.{}",
        checkpoint.string(), group_.rank(), list_problems(differences));
  });
  if (wrong_base) throw PermanentFailure(wrong_base->what());
  base_.make_final();
  load_plan.run([&] { status_.heartbeat(); });
  // Otherwise one rank's next save could remove files that another rank is still reading.
  barrier(group_);
}

std::optional<std::int64_t> Checkpointer::restore() {
  auto found = find_newest_step();
  has_restored_ = true;
  if (!found) {
    base_.make_final();
    awaits_restore_ = false;
    return std::nullopt;
  }
  LoadPlan load_plan(std::move(found->tensors), registry_);
  const std::int64_t step = load_plan.number<std::int64_t>(kStepKey).value_or(0);
  const auto best = load_plan.has(kBestKey) ? load_plan.number<double>(kBestKey) : std::nullopt;
  tracked_.plan(Scope::kEverything, found->rank_is_new, load_plan);
  plan_random_state(random_, step, load_plan);  // Last: a trainer's load function may draw numbers.
  overwrite(load_plan, found->path);
  random_.follow_tensor_group();
  best_.so_far = best;
  awaits_restore_ = false;
  untracked_names_ = load_plan.names();
  std::erase_if(untracked_names_, [&](const std::string& name) {
    return name == kReservedName || tracked_.has(name);
  });
  if (group_.rank() != 0) return step;

  const bool is_resized = found->world_size != group_.size();
  log_info(fmt::format("resumed from {}, after step {}{}.", found->path.string(), step,
                       is_resized ? fmt::format(" at a world size of {}", found->world_size) : ""));
  if (found->non_finite > 0) {
    log_warning(
        fmt::format("{} of its values are NaN or infinite. Unless those are masks, move it away, "
                    "to resume from the last finite one. ddplaunch inspect shows which that is.",
                    found->non_finite));
  }
  if (is_resized && tracked_.has_any_per_rank()) {
    log_warning("of what is tracked per rank, new ranks have nothing, and the rest is dropped.");
  }
  if (!untracked_names_.empty() && writer()) {
    log_warning(fmt::format("it also holds '{}', which later checkpoints will lack unless tracked.",
                            fmt::join(untracked_names_, "', '")));
  }
  return step;
}

void Checkpointer::require_can_save() const {
  if (!writer()) {
    throw Error(kExitUsage, "{} was opened with .read_only, so nothing can be saved there.",
                store_.directory().string());
  }
  if (!awaits_restore_) return;
  throw Error(kExitUsage,
              "{} holds an earlier run's checkpoints, which this run's would push out. Call "
              "restore() to go on from them, or choose another directory.",
              store_.directory().string());
}

void Checkpointer::prepare_to_save() {
  require_can_save();
  StateDict state = tracked_.collect(Scope::kNoCallbacks);
  leave_out_frozen(state);
  writer()->reserve(select_rank_files(state, group_, registry_));
}

std::int64_t Checkpointer::leave_out_frozen(StateDict& state) {
  base_.make_final();
  return options_.trained_only ? base_.leave_out_of(state) : 0;
}

StateDict Checkpointer::collect(std::int64_t step) const {
  StateDict state = tracked_.collect(Scope::kEverything);
  collect_random_state(random_, state.shared, state.own);
  if (best_.so_far) state.shared.push_back({kBestKey, tensor_of_number(*best_.so_far)});
  state.shared.push_back({kStepKey, tensor_of_number(step)});
  return state;
}

void Checkpointer::save(std::int64_t step, std::function<void()> on_disk) {
  registry_.unreduced.require_unchanged();
  require_can_save();
  write(collect(step), step, std::nullopt, std::move(on_disk));
}

void Checkpointer::take_snapshot(std::int64_t step, bool can) {
  registry_.unreduced.require_unchanged();
  const auto since_save = std::chrono::steady_clock::now() - last_save;
  snapshots_.take(can, store_.directory(), step, since_save, [&](const RankInfo& place) {
    finite_check_.check_all();
    finite_check_.require_finite();
    StateDict state;
    fail_together(group_, [&] {
      try {
        state = collect(step);
      } catch (const std::exception& error) {  // From one of the trainer's own functions, too.
        throw Error("rank {} cannot save step {}: {}", group_.rank(), step, error.what());
      }
    });
    leave_out_frozen(state);
    RankFiles files = select_rank_files(state, group_, registry_, &place);
    require_same_layout(files, group_);
    return files;
  });
}

void Checkpointer::write(StateDict state, std::int64_t step, std::optional<double> best,
                         std::function<void()> on_disk) {
  synchronize_stream(group_.device());  // This wait counts as the step's time, not the save's.
  finite_check_.check_all();
  finite_check_.require_finite();
  const std::int64_t frozen = leave_out_frozen(state);
  const RankFiles files = select_rank_files(state, group_, registry_);
  require_same_layout(files, group_);
  for (const std::string& key : find_unequal(state, group_, registry_)) {
    if (group_.rank() != 0 || !unequal_names_.insert(key.substr(0, key.find('/'))).second) continue;
    log_warning(fmt::format(
        "'{}' differs between ranks, but all will get rank 0's back. For a value of which each "
        "rank has its own, use track_per_rank. For an average of weights, use AveragedWeights.",
        key));
  }
  store_.start_write(files,
                     {.step = step,
                      .world_size = group_.size(),
                      .time = std::time(nullptr),
                      .best = best,
                      .version = lowest_version_for(files, frozen),
                      .frozen = frozen},
                     best ? 1 : options_.keep, std::move(on_disk));
}

void Checkpointer::recall_best(Best goal) {
  if (!goal_) {
    goal_ = goal;
    if (auto found = store_.newest_intact(proto::Series::kBest)) {
      LoadPlan stored(std::move(found->tensors), registry_);
      best_.on_disk = {.value = stored.number<double>(kBestKey).value_or(0),
                       .step = stored.number<std::int64_t>(kStepKey).value_or(0)};
      goal_ = stored.number<bool>(kBestIsMaxKey).value_or(false) ? Best::kMax : Best::kMin;
    } else {
      best_.so_far.reset();  // The best weights are gone, so the next value must be saved.
    }
  }
  if (goal_ == goal) return;
  throw Error(kExitUsage,
              "the best in {} is the {} value, but save_if_best now asks for the other. Keep to "
              "one, or choose another directory.",
              store_.directory().string(), goal_ == Best::kMax ? "highest" : "lowest");
}

bool Checkpointer::save_if_best(double value, Best goal, std::int64_t step) {
  require_can_save();
  StateDict state = tracked_.collect(Tracked::Scope::kModules);
  if (state.shared.empty() && state.own.empty()) {
    throw Error(kExitUsage, "save_if_best saves modules, but none is tracked. Track one first.");
  }
  recall_best(goal);
  const double mean = mean_of_ranks(group_, value);
  const BestRecord::Verdict verdict = best_.judge(mean, goal, step);
  if (verdict.must_be_saved) {
    state.shared.insert(state.shared.end(),
                        {{kStepKey, tensor_of_number(step)},
                         {kBestKey, tensor_of_number(mean)},
                         {kBestIsMaxKey, tensor_of_number(goal == Best::kMax)}});
    write(std::move(state), step, mean, {});
  }
  return verdict.is_best;
}

bool Checkpointer::restore_best() {
  auto found = find_or_fail(proto::Series::kBest);
  if (!found) return false;
  LoadPlan load_plan(std::move(found->tensors), registry_);
  const auto step = load_plan.number<std::int64_t>(kStepKey).value_or(0);
  const auto value = load_plan.number<double>(kBestKey).value_or(0);
  tracked_.plan(Tracked::Scope::kModules, found->rank_is_new, load_plan);
  overwrite(load_plan, found->path);
  if (group_.rank() == 0) {
    log_info(fmt::format("restored the modules of {}, with {:g} at step {}.", found->path.string(),
                         value, step));
  }
  return true;
}

}  // namespace ddplaunch::detail
