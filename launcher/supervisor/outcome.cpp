#include "launcher/supervisor/outcome.h"

#include <algorithm>
#include <csignal>

#include "common/error.h"

namespace ddplaunch {

bool Outcome::is_saved() const {
  return !hang && !lost && !exits.empty() &&
         std::ranges::all_of(exits, [&](const RankExited& exit) {
           return exit.code == kExitRunAgain && (exit.saves_on_stop || stop_signal);
         });
}

bool Outcome::finished_before_stop() const {
  return stop_signal && !exits.empty() && std::ranges::all_of(exits, [](const RankExited& exit) {
           return exit.saves_on_stop && !exit.failed();
         });
}

int Outcome::exit_code() const {
  if (stop_signal != SIGPIPE && is_saved()) return kExitRunAgain;
  if (stop_signal != SIGPIPE && finished_before_stop()) return kExitSuccess;
  if (stop_signal) return kExitSignalBase + *stop_signal;
  if (hang) return kExitHang;
  if (lost) return kExitLauncherFailed;
  if (!blamed) return kExitSuccess;
  return blamed->signal != 0 ? kExitSignalBase + blamed->signal : blamed->code;
}

std::optional<int> Outcome::root_cause() const {
  if (hang && !hang->stuck_ranks.empty()) return hang->stuck_ranks.front().rank;
  if (lost && !stop_signal) return lost->first_rank;
  if (stop_signal || !blamed || is_saved()) return std::nullopt;
  if (blamed->report && blamed->report->culprit) return blamed->report->culprit;
  if (blamed->lost_a_peer) {
    for (const RankExited& exit : exits) {
      if (!exit.failed() && !exit.after_our_signal) return exit.rank;  // Exited too early.
    }
  }
  return blamed->rank;
}

bool Outcome::is_worth_retrying() const {
  if (stop_signal) return false;
  if (hang || lost) return true;
  if (!blamed || (blamed->report && blamed->report->permanent)) return false;
  const int code = blamed->code;
  return code != kExitUsage && code != kExitRunAgain && code != kExitCannotRun &&
         code != kExitNotFound;
}

}  // namespace ddplaunch
