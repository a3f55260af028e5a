#include "launcher/daemon/save_requests.h"

#include <utility>

namespace ddplaunch {

void SaveRequests::add(std::shared_ptr<const Attempt> attempt, const Answer& answer) {
  if (!attempt || !attempt->checkpoint_status().possible) {
    answer({.obstacle = "it is no trainer, or has not called ctx.checkpoints yet."});
    return;
  }
  attempt_ = std::move(attempt);
  waiting_.emplace(attempt_->request_save(), answer);
  if (!attempt_->has_live_ranks()) close();
  poll_soon();
}

void SaveRequests::close() {
  answer_completed();
  for (const auto& [number, answer] : std::exchange(waiting_, {})) {
    answer({.obstacle = "its ranks ended first. See ddplaunch logs."});
  }
}

void SaveRequests::answer_completed() {
  if (waiting_.empty()) return;
  const proto::CheckpointStatus status = attempt_->checkpoint_status();
  const auto result = status.step == proto::CheckpointStatus::kDeclined
                          ? proto::SaveResult{.obstacle = "its trainer has closed its checkpoints."}
                          : proto::SaveResult{.step = status.step};
  while (!waiting_.empty() && waiting_.begin()->first <= status.served) {
    waiting_.extract(waiting_.begin()).mapped()(result);
  }
}

// NOLINTBEGIN(misc-no-recursion): each call comes from the event loop.
void SaveRequests::poll_soon() {
  if (waiting_.empty()) return;
  timer_.start(std::chrono::milliseconds(20), [this] {
    answer_completed();
    poll_soon();
  });
}
// NOLINTEND(misc-no-recursion)

}  // namespace ddplaunch
