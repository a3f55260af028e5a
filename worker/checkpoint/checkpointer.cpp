#include "worker/checkpoint/checkpointer.h"

#include <ddplaunch/failure.h>
#include <fmt/ranges.h>

#include <ctime>
#include <utility>

#include "common/log.h"
#include "worker/checkpoint/random_state.h"
#include "worker/comm/collectives.h"
#include "worker/device/waits.h"

namespace ddplaunch::detail {

using proto::Series;
using Scope = Tracked::Scope;

Checkpointer::Checkpointer(const Group& group, const DataParallel& parallel, RandomStreams& random,
                           const std::filesystem::path& directory, const CheckpointOptions& options)
    : group_(group),
      parallel_(parallel),
      random_(random),
      directory_(absolute(directory.empty() ? "." : directory)),  // The trainer may chdir later.
      options_(options),
      finder_(group, directory_) {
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
                        fmt::format("read_only = {}", options.read_only)},
                       "ctx.checkpoints", "Give every rank the same options.");
  if (!options.read_only) {
    claim_directory();
    return;
  }
  fail_together(group, [&] {
    std::error_code unseen;
    if (is_directory(directory_, unseen)) return;
    throw Error(kExitUsage,
                "rank {} on {} finds no directory {} to read checkpoints from. Check the path, and "
                "that all nodes share it.",
                group.rank(), host_name(), directory_.string());
  });
}

void Checkpointer::claim_directory() {
  fail_together(group_, [&] {
    if (group_.rank() == 0) keeper_ = std::make_shared<Keeper>(directory_);
  });
  const std::string token = all_gather(group_, keeper_ ? keeper_->token() : "")[0];
  fail_together(group_, [&] {
    if (Keeper::token_in(directory_) == token && access(directory_.c_str(), W_OK) == 0) return;
    throw Error(kExitUsage,
                "to rank {} on {}, {} is not the directory that rank 0 has, or not one to write "
                "to. Checkpoints need one directory, on a file system that all nodes share.",
                group_.rank(), host_name(), directory_.string());
  });
  awaits_restore_ = !finder_.list(Series::kSteps).empty() || !finder_.list(Series::kBest).empty();
  writer_ = std::make_shared<Writer>(group_, directory_, token);
}

void Checkpointer::track(const std::string& name, const Trackable& what, bool per_rank) {
  if (passed_over_.contains(name)) {
    throw Error(kExitUsage,
                "'{}' is tracked after restore(), and so has not got what the checkpoint holds "
                "for it. Track everything first.",
                name);
  }
  tracked_.add(name, what, per_rank);
}

void Checkpointer::wait() {
  if (writer_) writer_->wait();
}

std::optional<FoundCheckpoint> Checkpointer::find_or_fail(Series series) {
  wait();
  auto found = finder_.newest_whole(series);
  if (found || !finder_.has_found_damage(series)) return found;
  throw PermanentFailure(fmt::format(
      "no {}checkpoint in {} is whole. ddplaunch inspect says what is wrong with each. Bring one "
      "back from a backup, or move them away to start afresh.",
      series == Series::kBest ? "best " : "", directory_.string()));
}

void Checkpointer::overwrite(Restoration& restoration,
                             const std::filesystem::path& checkpoint) const {
  const auto misfit = first_error(group_, [&] {
    if (restoration.problems().empty()) return;
    throw Error(
        "{} does not fit what rank {} tracks, so nothing was restored. Build and track what was "
        "saved, or choose another directory and take the weights with load_weights.{}",
        checkpoint.string(), group_.rank(), list_problems(restoration.problems()));
  });
  if (misfit) throw PermanentFailure(misfit->what());
  restoration.run([&] { group_.lockstep().beat(); });
  // No rank's next save may remove what another is still reading.
  barrier(group_);
}

std::optional<std::int64_t> Checkpointer::restore() {
  auto found = find_or_fail(Series::kSteps);
  if (!found) {
    awaits_restore_ = false;
    return std::nullopt;
  }
  Restoration restoration(std::move(found->tensors));
  const std::int64_t step = restoration.number<std::int64_t>(kStepKey).value_or(0);
  const auto best = restoration.has(kBestKey) ? restoration.number<double>(kBestKey) : std::nullopt;
  tracked_.plan(Scope::kEverything, found->rank_is_new, restoration);
  plan_random_state(random_, step, restoration);  // Last, as a trainer's load may draw from them.
  overwrite(restoration, found->path);
  best_.so_far = best;
  awaits_restore_ = false;
  passed_over_ = restoration.names();
  std::erase_if(passed_over_, [&](const std::string& name) {
    return name == kReservedName || tracked_.has(name);
  });
  if (group_.rank() != 0) return step;

  const bool is_resized = found->world_size != group_.size();
  log_info(fmt::format("resumed from {}, after step {}{}.", found->path.string(), step,
                       is_resized ? fmt::format(" at a world size of {}", found->world_size) : ""));
  if (is_resized && tracked_.has_any_per_rank()) {
    log_warning("of what is tracked per rank, new ranks have nothing, and the rest is dropped.");
  }
  if (!passed_over_.empty() && writer_) {
    log_warning(fmt::format("it also holds '{}', which later checkpoints will lack unless tracked.",
                            fmt::join(passed_over_, "', '")));
  }
  return step;
}

void Checkpointer::require_fit_to_save() const {
  if (!writer_) {
    throw Error(kExitUsage, "{} was opened with .read_only, so nothing can be saved there.",
                directory_.string());
  }
  if (!awaits_restore_) return;
  throw Error(kExitUsage,
              "{} holds an earlier run's checkpoints, which this run's would push out. Call "
              "restore() to go on from them, or choose another directory.",
              directory_.string());
}

void Checkpointer::prepare_to_save() {
  require_fit_to_save();
  writer_->reserve(share_out(tracked_.collect(Scope::kNoCallbacks), group_, parallel_));
}

void Checkpointer::save(std::int64_t step, std::function<void()> on_disk) {
  require_fit_to_save();
  Contents contents = tracked_.collect(Scope::kEverything);
  collect_random_state(random_, contents.shared, contents.own);
  if (best_.so_far) contents.shared.push_back({kBestKey, tensor_of_number(*best_.so_far)});
  contents.shared.push_back({kStepKey, tensor_of_number(step)});
  write(contents, step, std::nullopt, std::move(on_disk));
}

void Checkpointer::write(const Contents& contents, std::int64_t step, std::optional<double> best,
                         std::function<void()> on_disk) {
  synchronize_stream(group_.device());  // That time is the step's, and not the save's.
  const Share share = share_out(contents, group_, parallel_);
  require_same_layout(share, group_);
  const auto unequal = find_unequal(contents, group_);
  if (unequal && group_.rank() == 0 && !std::exchange(has_warned_of_unequal_, true)) {
    log_warning(fmt::format(
        "'{}' differs between ranks, but all will get rank 0's back. For a value of which each "
        "rank has its own, use track_per_rank.",
        *unequal));
  }
  writer_->start(share, {.keeper = keeper_,
                         .manifest = {.step = step,
                                      .world_size = group_.size(),
                                      .time = std::time(nullptr),
                                      .best = best,
                                      .version = share.has_pieces ? proto::kVersionWithShards : 1},
                         .keep = best ? 1 : options_.keep,
                         .damaged = finder_.damaged(),
                         .on_disk = std::move(on_disk)});
}

}  // namespace ddplaunch::detail
