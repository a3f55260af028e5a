#include "launcher/supervisor/node_list.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "launcher/cluster/command_line.h"

namespace ddplaunch {
namespace {

std::string first_few(std::vector<std::string> names) {
  constexpr std::size_t kMaxNames = 12;
  const std::size_t more = names.size() - std::min(names.size(), kMaxNames);
  names.resize(names.size() - more);
  return fmt::format("{}{}", fmt::join(names, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

}  // namespace

NodeList::NodeList(ClusterOptions options, proto::Join own, proto::Peer peer)
    : options_(std::move(options)) {
  add(std::move(own), std::move(peer));
}

std::optional<std::string> NodeList::reason_to_refuse(const proto::Join& join,
                                                      bool has_begun) const {
  const proto::Join& own = members_.at(0).join;
  std::vector<std::string> differences;
  for (const auto& [name, value] : own.settings) {
    const auto theirs = join.settings.find(name);
    if (theirs == join.settings.end() || theirs->second == value) continue;
    differences.push_back(fmt::format("{} is {} on {} and {} on {}", name, theirs->second,
                                      join.host, value, own.host));
  }
  if (!differences.empty()) {
    return fmt::format("{}. Give every node the same.", fmt::join(differences, "; "));
  }
  if (join.ranks < 1 || join.ranks > kMaxRanksPerNode || join.node_rank.value_or(0) < 0) {
    return fmt::format("{} asks for {} ranks, which no node can have.", join.host, join.ranks);
  }
  // A replacement that srun has started in a step of its own has its number in that step.
  const bool may_repeat_rank = has_begun && options_.may_fail_over;
  for (const auto& [number, member] : members_) {
    if (!join.node_rank || member.join.node_rank != join.node_rank || may_repeat_rank) continue;
    return fmt::format("{} and {} both have --node-rank {}. Give each node its own.",
                       member.join.host, join.host, *join.node_rank);
  }
  if (!is_full()) return std::nullopt;
  return fmt::format("the job has its {} nodes already, so {} is one too many. See --nnodes.",
                     options_.max_nodes, join.host);
}

int NodeList::add(proto::Join join, proto::Peer peer) {
  members_.emplace(arrivals_, Member{std::move(join), std::move(peer)});
  return arrivals_++;
}

std::vector<proto::Peer> NodeList::peers() const {
  std::vector<proto::Peer> all;
  all.reserve(members_.size());
  for (const auto& [number, member] : members_) all.push_back(member.peer);
  return all;
}

std::string NodeList::describe_missing_nodes() const {
  const std::string count = fmt::format("{} of {}{} nodes ha{} joined", members_.size(),
                                        options_.min_nodes < options_.max_nodes ? "at least " : "",
                                        options_.min_nodes, members_.size() == 1 ? "s" : "ve");
  std::vector<std::string> names;
  if (!options_.node_rank) {
    for (const auto& [number, member] : members_) names.push_back(member.join.host);
    return fmt::format("{}: {}.", count, first_few(names));
  }
  std::set<std::optional<int>> present;
  for (const auto& [number, member] : members_) present.insert(member.join.node_rank);
  for (int node = 0; node < options_.max_nodes; ++node) {
    if (present.contains(node)) continue;
    const auto& hosts = options_.expected_hosts;
    names.push_back(
        fmt::format("node {}", node) +
        (node < std::ssize(hosts) ? " on " + hosts[static_cast<std::size_t>(node)] : ""));
  }
  return fmt::format("{}. Missing: {}.", count, first_few(names));
}

int NodeList::assign_ranks(proto::Start common) {
  std::vector<Member*> in_order;
  int world_size = 0;
  for (auto& [number, member] : members_) {
    in_order.push_back(&member);
    world_size += member.join.ranks;
  }
  std::ranges::stable_sort(in_order.begin() + 1, in_order.end(), {},
                           [](const Member* member) { return member->join.node_rank; });
  proto::Start next = std::move(common);
  next.nodes = static_cast<int>(members_.size());
  next.world_size = world_size;
  hosts_by_first_rank_.clear();
  for (Member* member : in_order) {
    member->assignment = next;
    hosts_by_first_rank_[next.first_rank] = member->join.host;
    ++next.node_rank;
    next.first_rank += member->join.ranks;
  }
  return world_size;
}

std::string NodeList::host_of(int rank) const {
  return std::prev(hosts_by_first_rank_.upper_bound(std::max(rank, 0)))->second;
}

}  // namespace ddplaunch
