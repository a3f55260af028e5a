#include "launcher/daemon/save_requests.h"

#include <utility>

namespace ddplaunch {

void SaveRequests::add(std::shared_ptr<const Attempt> attempt, const Answer& answer) {
  if (!attempt || !attempt->saves().possible) {
    answer({.obstacle = "it is no trainer, or has not called ctx.checkpoints yet."});
    return;
  }
  attempt_ = std::move(attempt);
  waiting_.emplace(attempt_->request_save(), answer);
  if (!attempt_->has_live_ranks()) close();
  look_again_soon();
}

void SaveRequests::close() {
  answer_those_served();
  for (const auto& [number, answer] : std::exchange(waiting_, {})) {
    answer({.obstacle = "its ranks ended first. See ddplaunch logs."});
  }
}

void SaveRequests::answer_those_served() {
  if (waiting_.empty()) return;
  const proto::Saves saves = attempt_->saves();
  const auto result = saves.step == proto::Saves::kDeclined
                          ? proto::SaveResult{.obstacle = "its trainer has closed its checkpoints."}
                          : proto::SaveResult{.step = saves.step};
  while (!waiting_.empty() && waiting_.begin()->first <= saves.served) {
    waiting_.extract(waiting_.begin()).mapped()(result);
  }
}

// NOLINTBEGIN(misc-no-recursion): each call comes from the event loop.
void SaveRequests::look_again_soon() {
  if (waiting_.empty()) return;
  timer_.start(std::chrono::milliseconds(20), [this] {
    answer_those_served();
    look_again_soon();
  });
}
// NOLINTEND(misc-no-recursion)

}  // namespace ddplaunch
