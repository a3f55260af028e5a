#include "proto/cluster.h"

#include <array>
#include <boost/describe/enum.hpp>
#include <boost/json/value_from.hpp>
#include <set>

#include "proto/lines.h"

namespace ddplaunch::proto {

BOOST_DESCRIBE_ENUM(StopOrder, kNone, kSaveAndRegroup, kSaveAndStop, kAbandon)
BOOST_DESCRIBE_STRUCT(Progress, (),
                      (calls, last_call, waiting, step, beats, unreached_call, group,
                       reached_in_other_groups))
BOOST_DESCRIBE_STRUCT(Hello, (), (nonce))
BOOST_DESCRIBE_STRUCT(Join, (), (job, nonce, proof, host, ranks, node_rank, settings))
BOOST_DESCRIBE_STRUCT(Welcome, (), (proof))
BOOST_DESCRIBE_STRUCT(Refusal, (), (reason, is_for_another_job))
BOOST_DESCRIBE_STRUCT(Heartbeat, (), ())
BOOST_DESCRIBE_STRUCT(Peer, (), (id, host, address, port))
BOOST_DESCRIBE_STRUCT(JobHistory, (), (uid, attempts, restarts))
BOOST_DESCRIBE_STRUCT(JobState, (), (term, members, history))
BOOST_DESCRIBE_STRUCT(Introduction, (), (peer, history))
BOOST_DESCRIBE_STRUCT(Admitted, (), ())
BOOST_DESCRIBE_STRUCT(Redirect, (), (address, port))
BOOST_DESCRIBE_ENUM(Vote::Kind, kPrepare, kPromise, kPropose, kAccept, kDecided, kBehind)
BOOST_DESCRIBE_STRUCT(Vote, (), (kind, ballot, accepted_ballot, state, from, to, term))
BOOST_DESCRIBE_STRUCT(RankExited, (),
                      (rank, code, signal, report, saves_on_stop, lost_a_peer, step, stderr_tail,
                       crash_stack, progress, said))
BOOST_DESCRIBE_STRUCT(StopRequested, (), (signal))
BOOST_DESCRIBE_STRUCT(CannotStart, (), (code, reason))
BOOST_DESCRIBE_STRUCT(Query, (), (id, wants_stacks))
BOOST_DESCRIBE_STRUCT(RankDetails, (),
                      (status, progress, output_is_blocked, stack, why_no_stack, said))
BOOST_DESCRIBE_STRUCT(StatusReply, (), (id, ranks))
BOOST_DESCRIBE_STRUCT(Notice, (), (text))
BOOST_DESCRIBE_STRUCT(Start, (),
                      (attempt, node_rank, nodes, first_rank, world_size, store_port,
                       launcher_serves_store, job_uid, restarts))
BOOST_DESCRIBE_STRUCT(Signal, (), (signal, order))
BOOST_DESCRIBE_STRUCT(StatusRequest, (), (id, wants_stacks, only_of))
BOOST_DESCRIBE_STRUCT(Ending, (), (exit_code, culprit, is_hang, headline, summary, restart, said))

namespace {

// Wire names, in the order of ClusterMessage's alternatives. They must not change.
constexpr std::array<std::string_view, std::variant_size_v<ClusterMessage>> kClusterTypes{
    "hello",        "join",         "welcome",  "refusal",  "heartbeat", "rank_exited", "stop",
    "cannot_start", "query",        "sighting", "notice",   "start",     "signal",      "survey",
    "ending",       "introduction", "admitted", "redirect", "vote"};

}  // namespace

bool have_same_ids(const std::vector<Peer>& one, const std::vector<Peer>& other) {
  const auto ids_of = [](const std::vector<Peer>& peers) {
    std::set<std::string> ids;
    for (const Peer& peer : peers) ids.insert(peer.id);
    return ids;
  };
  return ids_of(one) == ids_of(other);
}

std::string encode_job_state(const JobState& state) {
  return line_of({{"state", json::value_from(state)}});
}

std::optional<JobState> decode_job_state(std::string_view text) {
  return read_line<JobState>(
      text, [](const json::value& fields) { return json::value_to<JobState>(fields.at("state")); });
}

std::string encode_for_cluster(const ClusterMessage& message) {
  const auto body = std::visit([](const auto& typed) { return json::value_from(typed); }, message);
  return line_of({{"type", kClusterTypes.at(message.index())}, {"body", body}});
}

std::optional<ClusterMessage> decode_from_cluster(std::string_view line) {
  return read_typed_line<ClusterMessage>(
      line, kClusterTypes, [](std::size_t type, const json::value& fields) {
        return read_alternative<ClusterMessage>(type, fields.at("body"));
      });
}

}  // namespace ddplaunch::proto
