#include "launcher/supervisor/membership.h"

#include <algorithm>
#include <utility>

namespace ddplaunch {
namespace {

using Kind = proto::Vote::Kind;

// Each node waits this much longer than the one before it, so that usually only one is a candidate.
constexpr int kTicksPerPlace = 4;
// A proposal lists every node, so it is repeated less often than the other messages.
constexpr int kTicksPerProposal = 3;

}  // namespace

std::vector<Membership::Action> Membership::handle(const Event& event) {
  if (!term_.has_given_up) std::visit([this](const auto& specific) { on(specific); }, event);
  return std::exchange(actions_, {});
}

bool Membership::needs_ticks() const {
  return !term_.has_given_up && (term_.is_leaderless || term_.campaign || term_.promised > 0);
}

void Membership::on(const ChangeMembers& change) {
  if (state_.term == 0) state_ = {.term = 1, .members = {self_}};  // This node founds the job.
  // Ballot 0 must never get a second value.
  if (position_of(self_.id) != 0 || term_.accepted || term_.promised > 0) return;
  Campaign& campaign = term_.campaign.emplace();
  campaign.value = {state_.term + 1, change.members, change.history};
  propose(campaign);
}

void Membership::on(const LeaderLost& /*lost*/) {
  const int position = position_of(self_.id).value_or(0);
  if (position == 0 || std::exchange(term_.is_leaderless, true)) return;
  if (state_.members.size() == 2) {
    give_up();
    return;
  }  // Every quorum includes the leader.
  wait_for_turn(position - 1);
  if (const auto deferred = std::exchange(term_.deferred, {})) on_prepare(*deferred);
  if (term_.ticks_until_campaign == 0 && !term_.campaign) begin_campaign();
}

void Membership::on(const Unreachable& unreachable) {
  term_.unreachable.insert(unreachable.id);
  if (term_.campaign) advance(*term_.campaign);
}

void Membership::on(const Tick& /*tick*/) {
  if (!needs_ticks()) return;
  // A node that still hears its leader leaves it to the leader to give up.
  const bool decides_for_itself = term_.is_leaderless || position_of(self_.id) == 0;
  if (decides_for_itself && ++term_.ticks_without_quorum > timing_.patience) {
    give_up();
    return;
  }
  const bool is_outbid = !term_.campaign || term_.campaign->ballot < term_.promised;
  if (is_outbid && --term_.ticks_until_campaign <= 0) {
    begin_campaign();
    return;
  }
  if (!term_.campaign) return;
  Campaign& campaign = *term_.campaign;
  ++campaign.ticks;
  if (is_quorum(campaign.answered)) ++campaign.ticks_with_quorum;
  if (!campaign.is_proposing || campaign.ticks % kTicksPerProposal == 0) send_requests(campaign);
  advance(campaign);
}

void Membership::on(const proto::Vote& vote) {
  if (vote.to != self_.id) return;  // It is for a launcher that had this address before.
  if (vote.kind == Kind::kDecided) {
    if (vote.state && vote.state->term > state_.term) adopt(*vote.state);
  } else if (vote.term < state_.term) {
    send(vote.from, {.kind = Kind::kDecided, .state = state_});
  } else if (vote.term > state_.term) {
    send(vote.from, {.kind = Kind::kBehind});
  } else if (is_member() && position_of(vote.from.id)) {
    if (vote.kind == Kind::kPrepare) on_prepare(vote);
    if (vote.kind == Kind::kPropose) on_propose(vote);
    if (vote.kind == Kind::kPromise || vote.kind == Kind::kAccept) on_answer(vote);
  }
}

void Membership::on_prepare(const proto::Vote& vote) {
  // One node that has lost its connection must not replace a leader whose ranks are training.
  if (!term_.is_leaderless && !term_.accepted) {
    if (!term_.deferred || term_.deferred->ballot < vote.ballot) term_.deferred = vote;
    return;
  }
  if (vote.ballot < term_.promised) return;
  term_.promised = vote.ballot;
  wait_for_turn(position_of(self_.id).value_or(0) + 1);
  // The leader's own proposal may be chosen already, so it goes on collecting the answers.
  if (term_.campaign && term_.campaign->ballot > 0) term_.campaign.reset();
  send(vote.from, {.kind = Kind::kPromise,
                   .ballot = vote.ballot,
                   .accepted_ballot = term_.accepted_ballot,
                   .state = term_.accepted});
}

void Membership::on_propose(const proto::Vote& vote) {
  if (vote.ballot < term_.promised || !vote.state) return;
  term_.promised = term_.accepted_ballot = vote.ballot;
  term_.accepted = vote.state;
  wait_for_turn(position_of(self_.id).value_or(0) + 1);
  if (term_.campaign && term_.campaign->ballot > 0) term_.campaign.reset();
  send(vote.from, {.kind = Kind::kAccept, .ballot = vote.ballot});
}

void Membership::on_answer(const proto::Vote& vote) {
  if (!term_.campaign) return;
  Campaign& campaign = *term_.campaign;
  if (vote.ballot != campaign.ballot || campaign.is_proposing != (vote.kind == Kind::kAccept)) {
    return;
  }
  campaign.answered.insert(vote.from.id);
  if (vote.state && vote.accepted_ballot > campaign.ballot_of_value) {
    campaign.value = vote.state;
    campaign.ballot_of_value = vote.accepted_ballot;
  }
  advance(campaign);
}

// No two nodes use the same ballot, because its remainder is the node's position.
void Membership::begin_campaign() {
  const auto members = std::ssize(state_.members);
  term_.promised = (term_.promised / members + 1) * members + position_of(self_.id).value_or(0);
  send_requests(term_.campaign.emplace(Campaign{.ballot = term_.promised,
                                                .answered = {self_.id},
                                                .value = term_.accepted,
                                                .ballot_of_value = term_.accepted_ballot}));
}

// NOLINTBEGIN(misc-no-recursion): a proposal follows the promises only once.
void Membership::advance(Campaign& campaign) {
  if (!is_quorum(campaign.answered)) return;
  if (campaign.is_proposing) {
    const proto::JobState next = campaign.value.value_or(state_);
    for (const proto::Peer& member : next.members) {
      if (member.id != self_.id) send(member, {.kind = Kind::kDecided, .state = next});
    }
    adopt(next);
    return;
  }
  // A value that some node has accepted may be chosen already, so it must be proposed again.
  if (campaign.value) {
    propose(campaign);
    return;
  }
  proto::JobState next{state_.term + 1, {self_}, state_.history};
  bool awaits_others = false;
  for (const proto::Peer& member : state_.members) {
    if (!campaign.answered.contains(member.id)) {
      awaits_others |= member.id != state_.members[0].id && !term_.unreachable.contains(member.id);
    } else if (member.id != self_.id) {
      next.members.push_back(member);
    }
  }
  if (awaits_others && campaign.ticks_with_quorum < timing_.grace) return;
  campaign.value = std::move(next);
  propose(campaign);
}

void Membership::propose(Campaign& campaign) {
  campaign.is_proposing = true;
  campaign.answered = {self_.id};
  term_.accepted = campaign.value;
  term_.accepted_ballot = campaign.ballot;
  send_requests(campaign);
  advance(campaign);
}
// NOLINTEND(misc-no-recursion)

// A repeated Prepare also tells those that have promised that their candidate is alive.
void Membership::send_requests(const Campaign& campaign) {
  for (const proto::Peer& member : state_.members) {
    if (member.id == self_.id) continue;
    if (campaign.is_proposing && !campaign.answered.contains(member.id)) {
      send(member, {.kind = Kind::kPropose, .ballot = campaign.ballot, .state = campaign.value});
    } else if (!campaign.is_proposing) {
      send(member, {.kind = Kind::kPrepare, .ballot = campaign.ballot});
    }
  }
}

void Membership::adopt(const proto::JobState& next) {
  state_ = next;
  term_ = {};
  actions_.emplace_back(Adopt{state_});
}

void Membership::give_up() {
  term_.has_given_up = true;
  actions_.emplace_back(GiveUp{static_cast<int>(state_.members.size())});
}

void Membership::send(const proto::Peer& to, proto::Vote vote) {
  vote.from = self_;
  vote.to = to.id;
  vote.term = state_.term;
  actions_.emplace_back(SendVote{to, std::move(vote)});
}

void Membership::wait_for_turn(int places) { term_.ticks_until_campaign = places * kTicksPerPlace; }

std::optional<int> Membership::position_of(const std::string& id) const {
  const auto found = std::ranges::find(state_.members, id, &proto::Peer::id);
  if (found == state_.members.end()) return std::nullopt;
  return static_cast<int>(found - state_.members.begin());
}

bool Membership::is_quorum(const std::set<std::string>& ids) const {
  const std::size_t members = state_.members.size();
  return 2 * ids.size() > members ||
         (2 * ids.size() == members && ids.contains(state_.members[0].id));
}

}  // namespace ddplaunch
