#include "worker/runtime/step_controller.h"

#include <ddplaunch/failure.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "common/log.h"
#include "worker/comm/collectives.h"
#include "worker/status/requests.h"

namespace ddplaunch {
namespace {

enum ControlFlag : std::uint8_t {
  kAsksToStop,
  kAsksToSave,
  kDueByTime,
  kStepIsLong,
  kWantsSnapshot
};

// After a step this long, one more collective costs nothing. It lets a request that arrived during
// backward be served now, and not a step later.
constexpr std::chrono::milliseconds kLongStep(250);
// No longer than the launcher gives the other ranks after a failure.
constexpr std::chrono::seconds kBriefWait(10);

// Returns a function whose last of `calls` calls, on any threads, calls `done`.
std::function<void()> after_all(std::function<void()> done, std::ptrdiff_t calls) {
  return [done = std::move(done), left = std::make_shared<std::atomic<std::ptrdiff_t>>(calls)] {
    if (--*left == 0) done();
  };
}

}  // namespace

std::int64_t StepController::count_step() {
  status_.set_step(++steps_);
  return steps_;
}

std::shared_ptr<detail::Checkpointer> StepController::open(
    bool read_only, const std::function<std::shared_ptr<detail::Checkpointer>()>& make) {
  wait_for_writes();  // One of them may hold the lock of the same directory.
  if (read_only) return make();
  requests::listen(status_);
  control_.read = [this] { return own_flags(); };
  auto opened = make();
  directories_.push_back({++directories_opened_, opened, opened->writer()});
  return opened;
}

std::ptrdiff_t StepController::count_open() const {
  return std::ranges::count_if(directories_,
                               [](const Directory& one) { return !one.checkpointer.expired(); });
}

ControlFlags::Values StepController::own_flags() const {
  ControlFlags::Values flags{};
  flags[kAsksToStop] =
      requests::stop_is_asked() || (requests::regroup_is_asked() && count_open() > 0) ? 1 : 0;
  flags[kAsksToSave] = requests::save_is_asked() ? 1 : 0;
  flags[kStepIsLong] = step_time_ > kLongStep ? 1 : 0;
  flags[kWantsSnapshot] = wants_snapshot() ? 1 : 0;
  if (group_.rank() != 0) return flags;  // Only one rank's clock decides.
  for (const Directory& directory : directories_) {
    const auto checkpointer = directory.checkpointer.lock();
    if (!checkpointer || checkpointer->options().interval.count() == 0) continue;
    if (Clock::now() - checkpointer->last_save < checkpointer->options().interval) continue;
    flags[kDueByTime] = directory.number;
    break;
  }
  return flags;
}

ControlFlags::Values StepController::sum_flags() {
  if (!control_.read) return {};
  const auto from_backward = std::exchange(control_.totals, std::nullopt);
  ControlFlags::Values totals = from_backward.value_or(ControlFlags::Values());
  if (!from_backward || totals[kStepIsLong] > 0) {
    std::vector<std::int64_t> numbers(totals.size());
    std::ranges::copy(own_flags(), numbers.begin());
    all_reduce(group_, numbers, Op::kSum, "ctx.step");
    std::ranges::copy(numbers, totals.begin());
  }
  const auto now = Clock::now();
  step_time_ = now - std::exchange(last_step_, now);
  return totals;
}

void StepController::save_or_stop() {
  if (exit_code_) throw Stopped();
  for (const Directory& directory : directories_) directory.writer->check();
  directories_.remove_if(
      [](const Directory& one) { return one.checkpointer.expired() && !one.writer->is_busy(); });
  const ControlFlags::Values totals = sum_flags();
  if (totals[kAsksToSave] > 0 || totals[kDueByTime] > 0) ++control_.times_served;
  const bool is_last = max_steps_ && steps_ >= *max_steps_;
  const bool stops = is_last || totals[kAsksToStop] > 0;
  const bool saves = save_where_due(stops || totals[kAsksToSave] > 0, totals[kDueByTime]);
  if (!stops) {
    if (totals[kWantsSnapshot] == group_.size() || snapshots_.is_due_at_every_step()) {
      take_snapshot();
    }
    return;
  }
  wait_for_writes();
  if (is_last && group_.rank() == 0) {
    log_info(fmt::format("step {} is the last by --max-steps.", steps_));
  }
  if (is_last) stop(kExitSuccess);
  stop(saves ? kExitRunAgain : kExitSignalBase + SIGTERM);
}

void StepController::resume_at(std::int64_t step, bool read_only) {
  steps_ = step;
  status_.set_step(step);
  metrics_.resume_at(step);
  parallel_.finite_check().resume_at(step);
  if (read_only || !max_steps_ || step < *max_steps_) return;
  if (group_.rank() == 0) {
    log_info(fmt::format("--max-steps is {}, so there is no step left to take.", *max_steps_));
  }
  stop(kExitSuccess);
}

bool StepController::save_where_due(bool is_requested, std::int64_t number_due_by_time) {
  const auto open = count_open();
  std::function<void()> on_disk;
  if (is_requested && open > 0) on_disk = after_all(requests::begin_to_serve(steps_), open);
  if (is_requested && open == 0 && control_.read) requests::decline();

  for (Directory& directory : directories_) {
    const auto checkpointer = directory.checkpointer.lock();
    if (!checkpointer) continue;
    const PhaseTimer::Scope scope(timer_, PhaseTimer::kSaving);
    if (!std::exchange(directory.is_prepared, true)) checkpointer->prepare_to_save();
    const std::int64_t every = checkpointer->options().every_steps;
    if (is_requested || directory.number == number_due_by_time ||
        (every > 0 && steps_ % every == 0)) {
      checkpointer->save(steps_, on_disk);
      checkpointer->last_save = Clock::now();
    }
  }
  return is_requested && open > 0;
}

std::shared_ptr<detail::Checkpointer> StepController::subject_of_snapshots() const {
  if (count_open() != 1) return nullptr;
  for (const Directory& directory : directories_) {
    const auto open = directory.checkpointer.lock();
    if (open && open->allows_snapshots()) return open;
  }
  return nullptr;
}

// A restart from a snapshot would skip a checkpoint that was still being written, so that goes
// first.
bool StepController::wants_snapshot() const {
  return snapshots_.is_due() && subject_of_snapshots() != nullptr &&
         std::ranges::none_of(directories_, &Writer::is_busy, &Directory::writer);
}

void StepController::take_snapshot() {
  const auto checkpointer = subject_of_snapshots();
  if (!checkpointer) return;
  if (snapshots_.is_due_at_every_step()) wait_for_writes();
  const PhaseTimer::Scope scope(timer_, PhaseTimer::kSaving);
  // Gradients are not saved.
  const bool is_accumulating =
      std::ranges::any_of(parallel_.replicas(), &Replica::has_local_gradients);
  checkpointer->take_snapshot(steps_, wants_snapshot() && !is_accumulating);
}

void StepController::stop(int exit_code) {
  exit_code_ = exit_code;
  requests::ignore_from_now_on();
  barrier(group_);  // When the first rank exits, the launcher signals the others.
  throw Stopped();
}

void StepController::wait_for_writes() {
  const PhaseTimer::Scope scope(timer_, PhaseTimer::kSaving);
  for (const Directory& directory : directories_) directory.writer->wait();
}

void StepController::wait_briefly_for_writes() const {
  for (const Directory& directory : directories_) directory.writer->wait_quietly(kBriefWait);
}

}  // namespace ddplaunch
