#include "launcher/leader/nodes.h"

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

// A node waits five for its ranks' stacks.
constexpr std::chrono::seconds kTimeToAnswerASurvey(7);
constexpr std::chrono::seconds kTimeToPart(2);

}  // namespace

void Nodes::remove(int member) {
  if (const auto link = links_.extract(member)) link.mapped()->close();
  std::vector<std::uint64_t> ids;
  ids.reserve(surveys_.size());
  for (const auto& [id, survey] : surveys_) ids.push_back(id);
  for (const std::uint64_t id : ids) take(member, {.id = id});
  if (links_.empty() && on_alone_) std::exchange(on_alone_, {})();
}

void Nodes::send(int member, const proto::ClusterMessage& message) const {
  if (member == 0) to_own_node_(message);
  if (const auto link = links_.find(member); link != links_.end()) link->second->send(message);
}

void Nodes::send_to_all(const proto::ClusterMessage& message) const {
  to_own_node_(message);
  for (const auto& [member, link] : links_) link->send(message);
}

void Nodes::survey(proto::Survey survey, std::function<void(const Seen&)> done) {
  survey.id = ++surveys_begun_;
  OpenSurvey& open = surveys_[survey.id] = {
      .awaited = {0},
      .done = std::move(done),
      .deadline = std::make_shared<boost::asio::steady_timer>(io_, kTimeToAnswerASurvey)};
  for (const auto& [member, link] : links_) open.awaited.insert(member);
  open.deadline->async_wait([this, id = survey.id](const auto& /*cancelled*/) { conclude(id); });
  send_to_all(survey);
}

void Nodes::take(int member, const proto::Sighting& sighting) {
  const auto found = surveys_.find(sighting.id);
  if (found == surveys_.end() || found->second.awaited.erase(member) == 0) return;
  std::ranges::copy(sighting.ranks, std::back_inserter(found->second.seen));
  if (found->second.awaited.empty()) conclude(sighting.id);
}

void Nodes::conclude(std::uint64_t id) {
  auto open = surveys_.extract(id);
  if (!open) return;
  Seen& seen = open.mapped().seen;
  std::ranges::sort(seen, {}, [](const proto::SeenRank& rank) { return rank.status.rank; });
  open.mapped().done(seen);
}

void Nodes::when_alone(std::function<void()> done) {
  if (links_.empty()) {
    done();
    return;
  }
  on_alone_ = std::move(done);
  parting_.start(kTimeToPart, [this] {
    if (on_alone_) std::exchange(on_alone_, {})();
  });
}

}  // namespace ddplaunch
