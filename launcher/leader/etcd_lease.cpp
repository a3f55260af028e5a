#include "launcher/leader/etcd_lease.h"

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "common/units.h"
#include "launcher/net/dial.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {
namespace {

constexpr std::chrono::seconds kShortestLease(2);  // etcd's own minimum, by default.
constexpr std::chrono::milliseconds kLongestEtcdCall(5000);
constexpr std::chrono::milliseconds kLongestEtcdPause(500);
// The other nodes have this many leases' time to take over.
constexpr int kLeasesPerState = 3;

std::optional<proto::JobState> state_in(const std::optional<EtcdClient::Entry>& entry) {
  if (!entry) return std::nullopt;
  auto state = proto::decode_job_state(entry->value);
  if (state && !state->members.empty()) return state;
  throw Error("etcd has a key of this job that no ddplaunch of this version has written");
}

}  // namespace

EtcdLease::EtcdLease(boost::asio::io_context& io, const ClusterOptions& cluster, proto::Join join,
                     OnListening on_listening, Listeners listeners)
    : io_(io),
      cluster_(cluster),
      join_(std::move(join)),
      on_listening_(std::move(on_listening)),
      listeners_(std::move(listeners)),
      time_to_live_(
          std::max(kShortestLease, ceil<std::chrono::seconds>(cluster.heartbeat_timeout))),
      client_(cluster.endpoints,
              std::min(kLongestEtcdCall, std::chrono::milliseconds(time_to_live_) / 3)),
      leader_key_(fmt::format("{}/{}/leader", cluster.etcd_prefix, cluster.job)),
      state_key_(fmt::format("{}/{}/state", cluster.etcd_prefix, cluster.job)),
      is_searching_(true) {
  start_task(io_, find_leader());
}

// NOLINTBEGIN(misc-no-recursion): a task starts in a new turn of the event loop.
bool EtcdLease::replace_leader(bool has_trained) {
  has_trained_ = has_trained;
  if (!std::exchange(is_searching_, true)) start_task(io_, find_leader());
  return true;
}

EtcdLease::Task<void> EtcdLease::find_leader() {
  const auto start = Clock::now();
  auto next_notice = start + std::chrono::seconds(2);
  for (std::chrono::milliseconds pause(10); !is_closed_;
       pause = std::min(2 * pause, kLongestEtcdPause)) {
    try {
      const bool is_done = co_await try_to_find_leader();
      if (is_done) co_return;
    } catch (const Error& error) {
      if (error.exit_code() == kExitLauncherFailed) co_return listeners_.on_failure(error.what());
      waiting_for_ = error.what();
    }
    if (Clock::now() - start > cluster_.join_timeout) {
      co_return listeners_.on_failure(fmt::format(
          "No leader was found within {}: {}. Check etcd and the network, or raise --join-timeout.",
          format_duration(cluster_.join_timeout), waiting_for_));
    }
    if (Clock::now() > next_notice) {
      next_notice = Clock::now() + std::chrono::seconds(30);
      listeners_.on_waiting(fmt::format("waiting for a leader: {}.", waiting_for_));
    }
    co_await pause_for(pause);
  }
}

EtcdLease::Task<bool> EtcdLease::try_to_find_leader() {
  const auto lease = co_await client_.get(leader_key_);
  if (on_listening_) co_await listen();
  const auto stored = state_in(co_await client_.get(state_key_));
  const bool is_member =
      stored && std::ranges::count(stored->members, self_.id, &proto::Peer::id) > 0;
  if (const auto held = state_in(lease); held && lease) {
    const proto::Peer leader = held->members[0];
    const Dialed dialed = co_await dial(&cluster_, join_, leader.address, leader.port);
    const bool is_ours = leader.id == self_.id;  // We have stepped down, but etcd does not know.
    const bool has_answered =
        dialed.outcome == Dialed::kWelcome || dialed.outcome == Dialed::kRefusal;
    if (has_answered && !is_ours) {
      is_searching_ = false;
      listeners_.on_state(*held);
      co_return true;
    }
    // A member has ended its ranks by now, so the leader cannot train, even if it is alive.
    if (is_ours || (is_member && dialed.outcome == Dialed::kNothingListens)) {
      co_await client_.revoke(lease->lease);
    }
    waiting_for_ = fmt::format("{} has the lease, at {}: {}", leader.host,
                               format_endpoint(leader.address, leader.port), dialed.reason);
    co_return false;
  }
  if (!stored && has_trained_) {
    throw Error(kExitLauncherFailed,
                "The job is no longer in etcd: it has ended, or all its nodes were cut off.");
  }
  waiting_for_ =
      stored && !is_member ? "the job's nodes may still take over" : "none has the lease";
  if (stored && !is_member) co_return false;
  if (!stored && (cluster_.only_joins || !cluster_.is_node_0().value_or(true))) co_return false;
  co_return co_await try_to_lead(stored.value_or(proto::JobState()));
}

EtcdLease::Task<void> EtcdLease::listen() {
  const std::string host = cluster_.local_address.value_or(client_.own_address());
  const std::vector<std::string> addresses = co_await resolve_in_background(host);
  if (addresses.empty()) throw Error("--local-addr is {}, which has no address", host);
  self_ = std::exchange(on_listening_, {})(listen_on(addresses[0], 0));
}

EtcdLease::Task<bool> EtcdLease::try_to_lead(proto::JobState stored) {
  const auto asked = Clock::now();
  Leases leases;
  leases.of_leader = co_await client_.grant(time_to_live_);
  proto::JobState state{stored.term + 1, {self_}, stored.history};
  const EtcdClient::Entry claim{proto::encode_job_state(state), leases.of_leader};
  const bool has_won = co_await client_.create(leader_key_, claim);
  if (!has_won) co_return false;
  leases.of_state = co_await client_.grant(kLeasesPerState * time_to_live_);
  if (is_closed_) co_return true;
  // The new leader waits for the old members, except for their leader.
  for (const proto::Peer& member : stored.members) {
    if (member != stored.members[0] && member.id != self_.id) state.members.push_back(member);
  }
  leases_ = leases;
  is_searching_ = false;
  start_task(io_, keep_renewing(leases, asked));
  if (stored.term == 0) {
    listeners_.on_state(state);
  } else {
    co_await store(leases, state);
  }
  co_return true;
}

EtcdLease::Task<void> EtcdLease::keep_renewing(Leases leases, Clock::time_point renewed) {
  std::chrono::milliseconds pause = std::chrono::milliseconds(time_to_live_) / 4;
  while (true) {
    co_await pause_for(pause);
    if (!holds(leases)) co_return;
    const auto asked = Clock::now();
    std::string problem;
    try {
      const bool is_held = co_await client_.renew(leases.of_leader);
      if (!holds(leases)) co_return;
      if (!is_held) co_return step_down("its lease in etcd has ended.");
      renewed = asked;
      co_await client_.renew(leases.of_state);
    } catch (const Error& error) {
      problem = error.what();
    }
    pause = std::chrono::milliseconds(time_to_live_) / (problem.empty() ? 4 : 20);
    if (holds(leases) && Clock::now() - renewed > time_to_live_) {
      co_return step_down(fmt::format("it could not renew its lease: {}.", problem));
    }
  }
}

void EtcdLease::agree_on(std::vector<proto::Peer> members, const proto::JobHistory& history) {
  if (leases_) start_task(io_, store(*leases_, {term_ + 1, std::move(members), history}));
}

EtcdLease::Task<void> EtcdLease::store(Leases leases, proto::JobState state) {
  const EtcdClient::Entry entry{proto::encode_job_state(state), leases.of_state};
  while (holds(leases)) {  // If etcd stays away, the lease ends.
    try {
      const bool is_stored =
          co_await client_.put_while_held(leader_key_, leases.of_leader, state_key_, entry);
      if (!holds(leases)) co_return;
      if (!is_stored) co_return step_down("its lease in etcd has ended.");
      term_ = state.term;
      co_return listeners_.on_state(state);
    } catch (const Error& error) {
      waiting_for_ = error.what();
    }
    co_await pause_for(kLongestEtcdPause);
  }
}

bool EtcdLease::holds(const Leases& leases) const {
  return leases_ && leases_->of_leader == leases.of_leader;
}

void EtcdLease::step_down(const std::string& why) {
  leases_.reset();
  listeners_.on_deposed(why);
  replace_leader(/*has_trained=*/term_ > 0);
}
// NOLINTEND(misc-no-recursion)

void EtcdLease::close(bool ends_job, std::function<void()> done) {
  is_closed_ = true;
  const auto leases = std::exchange(leases_, {});
  leases ? start_task(io_, release(*leases, ends_job, std::move(done))) : done();
}

// Without this, the same job could not start again until the leases had ended.
EtcdLease::Task<void> EtcdLease::release(Leases leases, bool ends_job, std::function<void()> done) {
  try {
    if (ends_job) co_await client_.revoke(leases.of_state);
    co_await client_.revoke(leases.of_leader);
  } catch (const Error& error) {
    waiting_for_ = error.what();  // They end by themselves.
  }
  done();
}

}  // namespace ddplaunch
