#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "proto/cluster.h"

// How the launchers of a job agree on its nodes and its leader. It makes no system call: events go
// in and actions come out. Messages may be lost, late or repeated.
namespace ddplaunch {

// The leader wants the job to have these nodes. It asks only while no rank is running.
struct ChangeMembers {
  std::vector<proto::Peer> members;
  proto::JobHistory history{};
};
// This node has lost its leader, and has ended its ranks.
struct LeaderLost {};
// Nothing answers at this node's address, so an election need not wait for it.
struct Unreachable {
  std::string id;
};
struct Tick {};

struct SendVote {
  proto::Peer to;
  proto::Vote vote;
};
// The job has a new state. This node may be missing from it.
struct Adopt {
  proto::JobState state;
};
// This node cannot reach a quorum of the `members`.
struct GiveUp {
  int members = 0;
};

// The members of each term choose the next term's state, with one round of Paxos. A quorum is more
// than half of them, or exactly half with their leader, so any two quorums share a node. The leader
// owns ballot 0, which needs no promises.
class Membership {
 public:
  using Event = std::variant<ChangeMembers, LeaderLost, Unreachable, Tick, proto::Vote>;
  using Action = std::variant<SendVote, Adopt, GiveUp>;

  // In ticks.
  struct Timing {
    int grace = 0;     // How long a candidate with a quorum waits for the other nodes.
    int patience = 0;  // How long a node goes on without a quorum.
  };

  Membership(proto::Peer self, Timing timing) : self_(std::move(self)), timing_(timing) {}

  std::vector<Action> handle(const Event& event);

  // Its term is 0 until this node has heard of a state.
  const proto::JobState& state() const { return state_; }
  bool is_member() const { return position_of(self_.id).has_value(); }
  bool needs_ticks() const;

 private:
  // This node's attempt to get a state chosen.
  struct Campaign {
    std::int64_t ballot = 0;
    bool is_proposing = false;  // Until then, it collects promises.
    std::set<std::string> answered{};
    std::optional<proto::JobState> value{};
    std::int64_t ballot_of_value = -1;
    int ticks = 0;
    int ticks_with_quorum = 0;
  };
  // All that is forgotten when a term ends.
  struct Term {
    bool is_leaderless = false;
    bool has_given_up = false;
    std::int64_t promised = 0;
    std::int64_t accepted_ballot = -1;
    std::optional<proto::JobState> accepted{};
    std::optional<proto::Vote> deferred{};  // A Prepare that came while the leader still answered.
    std::optional<Campaign> campaign{};
    std::set<std::string> unreachable{};
    int ticks_until_campaign = 0;
    int ticks_without_quorum = 0;
  };

  void on(const ChangeMembers& change);
  void on(const LeaderLost& lost);
  void on(const Unreachable& unreachable);
  void on(const Tick& tick);
  void on(const proto::Vote& vote);
  void on_prepare(const proto::Vote& vote);
  void on_propose(const proto::Vote& vote);
  void on_answer(const proto::Vote& vote);

  void begin_campaign();
  void advance(Campaign& campaign);
  void propose(Campaign& campaign);
  void send_requests(const Campaign& campaign);
  void adopt(const proto::JobState& next);
  void give_up();
  void send(const proto::Peer& to, proto::Vote vote);
  void wait_for_turn(int places);

  std::optional<int> position_of(const std::string& id) const;
  bool is_quorum(const std::set<std::string>& ids) const;

  proto::Peer self_;
  Timing timing_;
  proto::JobState state_;
  Term term_;
  std::vector<Action> actions_;
};

}  // namespace ddplaunch
