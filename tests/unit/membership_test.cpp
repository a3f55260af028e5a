#include "launcher/supervisor/membership.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

namespace ddplaunch {
namespace {

// Launchers on a network that loses, delays, repeats and reorders their messages.
class Cluster {
 public:
  struct Node {
    proto::Peer peer;
    Membership membership;
    bool has_crashed = false;
    bool has_given_up = false;
    bool has_lost_leader = false;
    bool is_changing_members = false;
    int side = 0;  // Of a partition.

    bool is_up() const { return !has_crashed && !has_given_up; }
    const proto::JobState& state() const { return membership.state(); }
    bool leads() const { return is_up() && !state().members.empty() && state().members[0] == peer; }
  };

  Cluster(unsigned seed, int size, Membership::Timing timing) : random_(seed), timing_(timing) {
    std::vector<proto::Peer> all;
    while (std::ssize(all) < size) all.push_back(add_node().peer);
    handle(nodes[0], ChangeMembers{all});
    while (!in_flight_.empty()) deliver_one();
  }

  bool chance(double probability) { return std::bernoulli_distribution(probability)(random_); }
  std::size_t pick(std::size_t count) { return random_() % count; }
  Node& any_node() { return nodes[pick(nodes.size())]; }
  Node& node(const proto::Peer& peer) { return nodes.at(std::stoul(peer.id)); }

  Node& add_node() {
    const proto::Peer peer{.id = std::to_string(nodes.size())};
    return nodes.emplace_back(Node{peer, Membership(peer, timing_)});
  }

  void handle(Node& at, const Membership::Event& event) {
    if (!at.is_up()) return;
    for (const Membership::Action& action : at.membership.handle(event)) {
      if (const auto* send = std::get_if<SendVote>(&action)) in_flight_.push_back(*send);
      if (std::holds_alternative<GiveUp>(action)) at.has_given_up = true;
      if (const auto* adopt = std::get_if<Adopt>(&action)) {
        at.has_lost_leader = at.is_changing_members = false;
        const auto known = chosen.try_emplace(adopt->state.term, adopt->state).first;
        has_two_states_in_a_term |= known->second != adopt->state;
      }
    }
  }

  void lose_leader(Node& at) {
    if (!at.membership.is_member() || at.leads()) return;
    at.has_lost_leader = true;
    handle(at, LeaderLost{});
  }

  // Any message may be the next, however old it is.
  void deliver_one() {
    if (in_flight_.empty()) return;
    std::swap(in_flight_[pick(in_flight_.size())], in_flight_.back());
    const SendVote message = in_flight_.back();
    if (!chance(repeats)) in_flight_.pop_back();
    Node& receiver = node(message.to);
    if (!chance(losses) && receiver.side == node(message.vote.from).side) {
      handle(receiver, message.vote);
    }
  }

  void run_for(int ticks) {
    while (ticks-- > 0) {
      for (Node& one : nodes) handle(one, Tick{});
      for (std::size_t left = 3 * in_flight_.size(); left > 0; --left) deliver_one();
    }
  }

  // A checkpoint needs the ranks of every member. They run only on a node that is in that term, has
  // its leader, and is not between attempts.
  void commit_where_possible() {
    for (Node& leader : nodes) {
      if (!leader.leads() || leader.is_changing_members) continue;
      const std::int64_t term = leader.state().term;
      const auto trains = [&](const proto::Peer& peer) {
        const Node& member = node(peer);
        return member.is_up() && !member.has_lost_leader && member.side == leader.side &&
               member.state().term == term;
      };
      if (!std::ranges::all_of(leader.state().members, trains)) continue;
      has_committed_in_an_old_term |= term < term_of_last_commit;
      term_of_last_commit = term;
    }
  }

  std::deque<Node> nodes;
  double losses = 0;
  double repeats = 0;
  std::map<std::int64_t, proto::JobState> chosen;
  std::int64_t term_of_last_commit = 0;
  bool has_two_states_in_a_term = false;
  bool has_committed_in_an_old_term = false;

 private:
  std::mt19937 random_;
  Membership::Timing timing_;
  std::vector<SendVote> in_flight_;
};

// A leader drops any nodes, whether or not they are gone, and may take a new one in.
void change_members(Cluster& cluster, Cluster::Node& leader) {
  std::vector<proto::Peer> members;
  for (const proto::Peer& peer : leader.state().members) {
    if (peer == leader.peer || cluster.chance(0.7)) members.push_back(peer);
  }
  if (cluster.chance(0.5)) members.push_back(cluster.add_node().peer);
  leader.is_changing_members = true;
  cluster.handle(leader,
                 ChangeMembers{members, {.attempts = static_cast<int>(cluster.pick(1000))}});
}

void make_random_move(Cluster& cluster) {
  Cluster::Node& node = cluster.any_node();
  const std::size_t move = cluster.pick(200);
  if (move < 130) {
    cluster.deliver_one();
  } else if (move < 175) {
    cluster.handle(node, Tick{});
  } else if (move < 187) {
    cluster.lose_leader(node);
  } else if (move < 191) {
    cluster.handle(node, Unreachable{cluster.any_node().peer.id});
  } else if (move < 197) {
    if (node.leads()) change_members(cluster, node);
  } else if (move < 199) {
    const bool heals = cluster.chance(0.5);
    for (Cluster::Node& one : cluster.nodes) one.side = heals || cluster.chance(0.5) ? 0 : 1;
  } else {
    node.has_crashed |= cluster.chance(0.5);
  }
}

TEST(Membership, NeverHasTwoLeadersThatBothCommit) {
  int with_a_new_leader = 0;
  for (unsigned seed = 0; seed < 10'000; ++seed) {
    Cluster cluster(seed, static_cast<int>(2 + seed % 5), {.grace = 1, .patience = 40});
    cluster.losses = 0.1 * (seed % 3);
    cluster.repeats = 0.1;
    cluster.commit_where_possible();
    for (int move = 0; move < 300; ++move) {
      make_random_move(cluster);
      cluster.commit_where_possible();
    }
    ASSERT_FALSE(cluster.has_two_states_in_a_term) << "seed " << seed;
    ASSERT_FALSE(cluster.has_committed_in_an_old_term) << "seed " << seed;
    with_a_new_leader +=
        cluster.chosen.at(cluster.term_of_last_commit).members[0].id != "0" ? 1 : 0;
  }
  EXPECT_GT(with_a_new_leader, 500) << "The schedules hardly reach what they are to test.";
}

TEST(Membership, ReplacesEachLeaderInTurnUntilTwoNodesAreLeft) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    Cluster cluster(seed, 6, {.grace = 30, .patience = 200});
    for (std::size_t left = 5; left > 0; --left) {
      cluster.losses = cluster.repeats = 0.2;
      std::ranges::find_if(cluster.nodes, &Cluster::Node::leads)->has_crashed = true;
      for (Cluster::Node& node : cluster.nodes) cluster.lose_leader(node);
      cluster.run_for(60);
      const auto up =
          static_cast<std::size_t>(std::ranges::count_if(cluster.nodes, &Cluster::Node::is_up));
      ASSERT_EQ(up, left == 1 ? 0 : left) << "seed " << seed;
      if (left == 1) break;
      cluster.commit_where_possible();
      ASSERT_EQ(cluster.chosen.at(cluster.term_of_last_commit).members.size(), left)
          << "seed " << seed;
    }
  }
}

TEST(Membership, OnlyTheSideWithAQuorumGoesOn) {
  for (const int size : {2, 3, 4, 5}) {
    for (unsigned far_side = 2; far_side < 1U << static_cast<unsigned>(size); far_side += 2) {
      Cluster cluster(far_side, size, {.grace = 2, .patience = 50});
      std::vector<proto::Peer> near;
      for (std::size_t index = 0; index < cluster.nodes.size(); ++index) {
        Cluster::Node& node = cluster.nodes[index];
        node.side = static_cast<int>(far_side >> index & 1U);
        node.side == 0 ? near.push_back(node.peer) : cluster.lose_leader(node);
      }
      cluster.handle(cluster.nodes[0], ChangeMembers{near});
      cluster.run_for(60);
      if (cluster.nodes[0].has_given_up) {
        for (const proto::Peer& follower : near) cluster.lose_leader(cluster.node(follower));
        cluster.run_for(60);
      }
      const int winner = 2 * std::ssize(near) >= size ? 0 : 1;  // The leader breaks a tie.
      for (const Cluster::Node& node : cluster.nodes) {
        SCOPED_TRACE(testing::Message() << node.peer.id << " of " << size << ", " << far_side);
        EXPECT_EQ(node.is_up(), node.side == winner);
        EXPECT_EQ(node.state().term, node.side == winner ? 3 : 2);
      }
    }
  }
}

TEST(Membership, OneNodeThatHasLostItsLeaderCannotReplaceIt) {
  Cluster cluster(0, 5, {.grace = 1, .patience = 20});
  cluster.lose_leader(cluster.nodes[1]);
  cluster.run_for(30);
  EXPECT_EQ(cluster.chosen.rbegin()->first, 2);
  EXPECT_TRUE(cluster.nodes[1].has_given_up);
  EXPECT_TRUE(cluster.nodes[0].leads());
}

}  // namespace
}  // namespace ddplaunch
