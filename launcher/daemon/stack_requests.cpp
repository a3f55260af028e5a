#include "launcher/daemon/stack_requests.h"

#include <fmt/format.h>

#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fstream>
#include <set>

namespace ddplaunch {
namespace {

struct Gathering {
  boost::asio::steady_timer timer;
  std::shared_ptr<const Attempt> attempt;
  std::function<void(const proto::Sighting&)> done;
  proto::Sighting sighting;
  std::set<proto::SeenRank*> awaited{};
  int looks_left = 250;
};

// NOLINTNEXTLINE(misc-no-recursion): each call comes from the event loop.
void look_for_stacks(const std::shared_ptr<Gathering>& gathering) {
  std::erase_if(gathering->awaited, [&](proto::SeenRank* seen) {
    const auto stack = gathering->attempt->take_stack(seen->status.rank);
    if (stack) seen->stack = *stack;
    return stack.has_value();
  });
  if (gathering->awaited.empty() || --gathering->looks_left == 0) {
    gathering->done(gathering->sighting);
    return;
  }
  gathering->timer.expires_after(std::chrono::milliseconds(20));
  gathering->timer.async_wait([gathering](const auto& /*never*/) { look_for_stacks(gathering); });
}

std::string in_place_of_a_stack(const proto::RankStatus& rank) {
  if (rank.state == "exited") return "It has exited.";
  std::string place;
  std::ifstream(fmt::format("/proc/{}/wchan", rank.pid)) >> place;
  return fmt::format("{}{} Try gdb -p {}{}.",
                     rank.step ? "It did not answer." : "Only a trainer tells its stack.",
                     place.size() > 1 ? " The kernel has it in " + place + "." : "", rank.pid,
                     rank.step ? "" : fmt::format(", or py-spy dump -p {}", rank.pid));
}

}  // namespace

void take_survey(boost::asio::io_context& io, const std::shared_ptr<Attempt>& attempt,
                 const proto::Survey& survey, std::function<void(const proto::Sighting&)> done) {
  const auto gathering =
      std::make_shared<Gathering>(boost::asio::steady_timer(io), attempt, std::move(done),
                                  proto::Sighting{survey.id, attempt->look()});
  for (proto::SeenRank& seen : gathering->sighting.ranks) {
    const proto::RankStatus& rank = seen.status;
    if (!survey.wants_stacks || survey.only_of.value_or(rank.rank) != rank.rank) continue;
    seen.why_no_stack = in_place_of_a_stack(rank);
    seen.said = attempt->said_by(rank.rank);  // Not even SIGKILL may end it.
    if (rank.state == "stopped" || rank.state == "exited" || seen.progress.calls == 0) continue;
    attempt->request_stack(rank.rank);
    gathering->awaited.insert(&seen);
  }
  look_for_stacks(gathering);
}

std::string describe_stacks(const std::vector<proto::SeenRank>& ranks) {
  std::string text = ranks.empty() ? "No rank is running.\n" : "";
  for (const proto::SeenRank& seen : ranks) {
    const proto::RankStatus& rank = seen.status;
    text += fmt::format("rank {}, pid {}{}, {}", rank.rank, rank.pid,
                        rank.host ? " on " + *rank.host : "", rank.state);
    if (rank.step) text += fmt::format(", at step {}", *rank.step);
    const std::string stack = seen.stack.empty() ? seen.why_no_stack : boost::trim_copy(seen.stack);
    text += fmt::format(":\n  {}\n", boost::replace_all_copy(stack, "\n", "\n  "));
  }
  return text;
}

}  // namespace ddplaunch
