#include "worker/checkpoint/step_boundary.h"

#include <ddplaunch/failure.h>

#include <atomic>
#include <csignal>
#include <utility>

#include "common/log.h"
#include "worker/checkpoint/requests.h"
#include "worker/comm/collectives.h"

namespace ddplaunch {
namespace {

enum StepBallotField : std::uint8_t { kAsksToStop, kAsksToSave, kDueByTime, kStepIsLong };

// Beside a step this long a vote costs nothing, and a request must not wait for a second step.
constexpr std::chrono::milliseconds kLongStep(250);
// No longer than the launcher gives the other ranks after a failure.
constexpr std::chrono::seconds kLingerLimit(10);

// A function whose last of so many calls, from any threads, calls `done`.
std::function<void()> after_all(std::function<void()> done, std::ptrdiff_t calls) {
  return [done = std::move(done), left = std::make_shared<std::atomic<std::ptrdiff_t>>(calls)] {
    if (--*left == 0) done();
  };
}

}  // namespace

std::shared_ptr<detail::Checkpointer> StepBoundary::open(const std::filesystem::path& directory,
                                                         const CheckpointOptions& options) {
  wait_for_writes();  // One of them may hold the lock of this very directory.
  if (!options.read_only) {
    requests::listen(group_.lockstep());
    parallel_.rider().cast = [this] { return cast(); };
  }
  auto opened =
      std::make_shared<detail::Checkpointer>(group_, parallel_, random_, directory, options);
  if (options.read_only) return opened;
  open_.push_back({.number = ++opened_, .checkpointer = opened, .writer = opened->writer()});
  return opened;
}

std::ptrdiff_t StepBoundary::count_live() const {
  return std::ranges::count_if(open_,
                               [](const Open& open) { return !open.checkpointer.expired(); });
}

Rider::Ballot StepBoundary::cast() const {
  Rider::Ballot ballot{};
  ballot[kAsksToStop] =
      requests::stop_is_asked() || (requests::regroup_is_asked() && count_live() > 0) ? 1 : 0;
  ballot[kAsksToSave] = requests::save_is_asked() ? 1 : 0;
  ballot[kStepIsLong] = step_time_ > kLongStep ? 1 : 0;
  if (group_.rank() != 0) return ballot;  // One clock decides.
  for (const Open& open : open_) {
    const auto checkpointer = open.checkpointer.lock();
    if (!checkpointer || checkpointer->options().interval.count() == 0) continue;
    if (Clock::now() - open.last_save < checkpointer->options().interval) continue;
    ballot[kDueByTime] = open.number;
    break;
  }
  return ballot;
}

Rider::Ballot StepBoundary::tally() {
  if (!parallel_.rider().cast) return {};
  const auto ridden = std::exchange(parallel_.rider().tally, std::nullopt);
  Rider::Ballot ballot = ridden.value_or(Rider::Ballot());
  if (!ridden || ballot[kStepIsLong] > 0) {
    std::vector<std::int64_t> numbers(ballot.size());
    std::ranges::copy(cast(), numbers.begin());
    all_reduce(group_, numbers, Op::kSum, "ctx.step's vote");
    std::ranges::copy(numbers, ballot.begin());
  }
  const auto now = Clock::now();
  step_time_ = now - std::exchange(last_step_, now);
  return ballot;
}

void StepBoundary::on_step(std::int64_t step) {
  if (exit_code_) throw Stopped();
  for (const Open& open : open_) open.writer->check();
  open_.remove_if(
      [](const Open& open) { return open.checkpointer.expired() && !open.writer->is_busy(); });

  const Rider::Ballot votes = tally();
  const bool is_last = max_steps_ && step >= *max_steps_;
  const bool stops = is_last || votes[kAsksToStop] > 0;
  const bool saves = save_where_due(step, stops || votes[kAsksToSave] > 0, votes[kDueByTime]);
  if (!stops) return;
  wait_for_writes();
  if (is_last && group_.rank() == 0) {
    log_info(fmt::format("step {} is the last by --max-steps.", step));
  }
  if (is_last) stop(kExitSuccess);
  stop(saves ? kExitRunAgain : kExitSignalBase + SIGTERM);
}

void StepBoundary::on_restore(std::int64_t step) {
  if (!max_steps_ || step < *max_steps_) return;
  if (group_.rank() == 0) {
    log_info(fmt::format("--max-steps is {}, so there is no step left to take.", *max_steps_));
  }
  stop(kExitSuccess);
}

bool StepBoundary::save_where_due(std::int64_t step, bool everywhere,
                                  std::int64_t number_due_by_time) {
  const auto live = count_live();
  std::function<void()> on_disk;
  if (everywhere && live > 0) on_disk = after_all(requests::begin_to_serve(step), live);
  if (everywhere && live == 0 && parallel_.rider().cast) requests::decline();
  for (Open& open : open_) {
    const auto checkpointer = open.checkpointer.lock();
    if (!checkpointer) continue;
    const TimeSheet::Entry entry(time_, TimeSheet::kSaving);
    if (!std::exchange(open.is_prepared, true)) checkpointer->prepare_to_save();
    const std::int64_t every = checkpointer->options().every_steps;
    if (everywhere || open.number == number_due_by_time || (every > 0 && step % every == 0)) {
      checkpointer->save(step, on_disk);
      open.last_save = Clock::now();
    }
  }
  return everywhere && live > 0;
}

void StepBoundary::stop(int exit_code) {
  exit_code_ = exit_code;
  requests::ignore_from_now_on();
  barrier(group_);  // The first rank's exit has the launcher signal the rest.
  throw Stopped();
}

void StepBoundary::wait_for_writes() {
  const TimeSheet::Entry entry(time_, TimeSheet::kSaving);
  for (const Open& open : open_) open.writer->wait();
}

void StepBoundary::linger_for_writes() const {
  for (const Open& open : open_) open.writer->wait_quietly(kLingerLimit);
}

}  // namespace ddplaunch
