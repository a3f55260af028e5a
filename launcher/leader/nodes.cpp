#include "launcher/leader/nodes.h"

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

// Longer than the five seconds that a node waits for its ranks' stacks.
constexpr std::chrono::seconds kStatusReplyTimeout(7);
constexpr std::chrono::seconds kDisconnectTimeout(2);

}  // namespace

void Nodes::remove(int member) {
  if (const auto link = links_.extract(member)) link.mapped()->close();
  std::vector<std::uint64_t> ids;
  ids.reserve(requests_.size());
  for (const auto& [id, request] : requests_) ids.push_back(id);
  for (const std::uint64_t id : ids) on_reply(member, {.id = id});
  if (links_.empty() && on_disconnected_) std::exchange(on_disconnected_, {})();
}

void Nodes::remove_all() {
  while (!links_.empty()) remove(links_.begin()->first);
}

void Nodes::send(int member, const proto::ClusterMessage& message) const {
  if (member == 0) to_own_node_(message);
  if (const auto link = links_.find(member); link != links_.end()) link->second->send(message);
}

void Nodes::send_to_all(const proto::ClusterMessage& message) const {
  to_own_node_(message);
  for (const auto& [member, link] : links_) link->send(message);
}

void Nodes::request_status(proto::StatusRequest request, std::function<void(const Details&)> done) {
  request.id = ++last_request_id_;
  PendingRequest& pending = requests_[request.id] = {
      .awaited = {0},
      .done = std::move(done),
      .deadline = std::make_shared<boost::asio::steady_timer>(io_, kStatusReplyTimeout)};
  for (const auto& [member, link] : links_) pending.awaited.insert(member);
  pending.deadline->async_wait(
      [this, id = request.id](const auto& /*cancelled*/) { complete(id); });
  send_to_all(request);
}

void Nodes::on_reply(int member, const proto::StatusReply& reply) {
  const auto found = requests_.find(reply.id);
  if (found == requests_.end() || found->second.awaited.erase(member) == 0) return;
  std::ranges::copy(reply.ranks, std::back_inserter(found->second.details));
  if (found->second.awaited.empty()) complete(reply.id);
}

void Nodes::complete(std::uint64_t id) {
  auto pending = requests_.extract(id);
  if (!pending) return;
  Details& details = pending.mapped().details;
  std::ranges::sort(details, {}, [](const proto::RankDetails& rank) { return rank.status.rank; });
  pending.mapped().done(details);
}

void Nodes::when_disconnected(std::function<void()> done) {
  if (links_.empty()) {
    done();
    return;
  }
  on_disconnected_ = std::move(done);
  disconnect_timer_.start(kDisconnectTimeout, [this] {
    if (on_disconnected_) std::exchange(on_disconnected_, {})();
  });
}

}  // namespace ddplaunch
