#include "launcher/daemon/requests.h"

#include <fmt/format.h>

#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fstream>
#include <set>
#include <utility>

namespace ddplaunch {
namespace {

struct PendingReply {
  boost::asio::steady_timer timer;
  std::shared_ptr<const Attempt> attempt;
  std::function<void(const proto::StatusReply&)> done;
  proto::StatusReply reply;
  std::set<proto::RankDetails*> awaited{};
  int polls_left = 250;
};

// NOLINTNEXTLINE(misc-no-recursion): each call comes from the event loop.
void poll_for_stacks(const std::shared_ptr<PendingReply>& pending) {
  std::erase_if(pending->awaited, [&](proto::RankDetails* details) {
    const auto stack = pending->attempt->take_stack(details->status.rank);
    if (stack) details->stack = *stack;
    return stack.has_value();
  });
  if (pending->awaited.empty() || --pending->polls_left == 0) {
    pending->done(pending->reply);
    return;
  }
  pending->timer.expires_after(std::chrono::milliseconds(20));
  pending->timer.async_wait([pending](const auto& /*never*/) { poll_for_stacks(pending); });
}

std::string explain_missing_stack(const proto::RankStatus& rank) {
  if (rank.state == "exited") return "It has exited.";
  std::string place;
  std::ifstream(fmt::format("/proc/{}/wchan", rank.pid)) >> place;
  return fmt::format("{}{} Try gdb -p {}{}.",
                     rank.step ? "It did not answer." : "Only a trainer tells its stack.",
                     place.size() > 1 ? " The kernel has it in " + place + "." : "", rank.pid,
                     rank.step ? "" : fmt::format(", or py-spy dump -p {}", rank.pid));
}

}  // namespace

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

void answer_status_request(boost::asio::io_context& io, const std::shared_ptr<Attempt>& attempt,
                           const proto::StatusRequest& request,
                           std::function<void(const proto::StatusReply&)> done) {
  const auto pending =
      std::make_shared<PendingReply>(boost::asio::steady_timer(io), attempt, std::move(done),
                                     proto::StatusReply{request.id, attempt->rank_details()});
  for (proto::RankDetails& details : pending->reply.ranks) {
    const proto::RankStatus& rank = details.status;
    if (!request.wants_stacks || request.only_of.value_or(rank.rank) != rank.rank) continue;
    details.why_no_stack = explain_missing_stack(rank);
    details.said = attempt->messages_of(rank.rank);  // Now, as the rank may never exit.
    if (rank.state == "stopped" || rank.state == "exited" || details.progress.calls == 0) continue;
    attempt->request_stack(rank.rank);
    pending->awaited.insert(&details);
  }
  poll_for_stacks(pending);
}

std::string describe_stacks(const std::vector<proto::RankDetails>& ranks) {
  std::string text = ranks.empty() ? "No rank is running.\n" : "";
  for (const proto::RankDetails& details : ranks) {
    const proto::RankStatus& rank = details.status;
    text += fmt::format("rank {}, pid {}{}, {}", rank.rank, rank.pid,
                        rank.host ? " on " + *rank.host : "", rank.state);
    if (rank.step) text += fmt::format(", at step {}", *rank.step);
    const std::string stack =
        details.stack.empty() ? details.why_no_stack : boost::trim_copy(details.stack);
    text += fmt::format(":\n  {}\n", boost::replace_all_copy(stack, "\n", "\n  "));
  }
  return text;
}

}  // namespace ddplaunch
