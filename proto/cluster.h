#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "proto/control.h"
#include "proto/messages.h"
#include "proto/status_table.h"

// Messages between the launchers of a job and its leader, which runs in one of them. That launcher
// uses the same messages. Ranks are global. Member names are JSON keys: do not rename.
namespace ddplaunch::proto {

// The first four messages are the handshake. They never change, so that any two releases can find
// out that their versions differ.
struct Hello {
  std::string nonce;
};

struct Join {
  std::string job{};
  std::string nonce{};
  std::string proof{};
  std::string host{};
  int ranks = 1;
  std::optional<int> node_rank{};
  std::map<std::string, std::string> settings{};  // Must be equal on all nodes.
};

struct Welcome {
  std::string proof;
};

struct Refusal {
  std::string reason;
  bool is_for_another_job = false;
};

struct Heartbeat {};

// In a job whose leader can be replaced.

// A launcher, and where it listens.
struct Peer {
  std::string id{};  // Random. A launcher that starts again has another.
  std::string host{};
  std::string address{};
  std::uint16_t port = 0;

  bool operator==(const Peer&) const = default;
};

// Whether both lists have the same launchers, in any order.
bool have_same_ids(const std::vector<Peer>& one, const std::vector<Peer>& other);

// What a new leader must carry on from the old one.
struct JobHistory {
  std::string uid{};  // Random, and equal on all nodes for the job's whole life.
  int attempts = 0;
  int restarts = 0;  // Those that count toward --max-restarts.

  bool operator==(const JobHistory&) const = default;
};

struct JobState {
  std::int64_t term = 0;        // Each change of the members starts a new term.
  std::vector<Peer> members{};  // The leader, and then its successors in order.
  JobHistory history{};         // As it was when the term began.

  bool operator==(const JobState&) const = default;
};

std::string encode_job_state(const JobState& state);
std::optional<JobState> decode_job_state(std::string_view text);

// A launcher that wants to join sends this after the handshake. It gets Admitted or a Redirect.
struct Introduction {
  Peer peer{};
  JobHistory history{};
};

struct Admitted {};

// Where the leader listens. The port is 0 if the sender knows no leader.
struct Redirect {
  std::string address{};
  std::uint16_t port = 0;
};

// See Membership.
struct Vote {
  enum class Kind : std::uint8_t { kPrepare, kPromise, kPropose, kAccept, kDecided, kBehind };

  Kind kind = Kind::kBehind;
  std::int64_t ballot = 0;
  std::int64_t accepted_ballot = -1;  // In a promise: the ballot of `state`.
  std::optional<JobState> state{};
  Peer from{};
  std::string to{};
  std::int64_t term = 0;  // The sender's.
};

// From a node.

struct RankExited {
  int rank = 0;
  int code = 0;    // If it exited by itself.
  int signal = 0;  // If a signal ended it.
  std::optional<Failure> report{};
  bool saves_on_stop = false;  // A trainer that has opened checkpoints.
  bool lost_a_peer = false;    // Its report or stderr shows that another rank failed first.
  std::optional<std::int64_t> step{};
  std::string stderr_tail{};
  std::string crash_stack{};
  bool after_our_signal = false;  // The Supervisor sets this.
  Progress progress{};
  std::string said{};  // For `ddplaunch check`: the rank's messages, one on each line.

  bool failed() const { return code != 0 || signal != 0; }
};

// SIGKILL kills at once, and SIGPIPE means that nobody reads the output.
struct StopRequested {
  int signal = 0;
};

struct CannotStart {
  int code = 0;
  std::string reason;
};

// For the command line. The leader asks all nodes, and sends back a StatusReply with this id.
struct Query {
  std::uint64_t id = 0;
  bool wants_stacks = false;
};

struct RankDetails {
  RankStatus status;
  Progress progress{};
  bool output_is_blocked = false;
  // The remaining fields are set only for a rank whose stack was requested.
  std::string stack{};
  std::string why_no_stack{};
  std::string said{};  // The messages that the rank has sent so far.
};

struct StatusReply {
  std::uint64_t id = 0;
  std::vector<RankDetails> ranks{};
};

// From the leader.

struct Notice {
  std::string text;
};

struct Start {
  int attempt = 0;
  int node_rank = 0;
  int nodes = 1;
  int first_rank = 0;
  int world_size = 1;
  std::uint16_t store_port = 0;
  bool launcher_serves_store = false;  // Otherwise rank 0 does.
  std::string job_uid{};
  int restarts = 0;
  // Not sent: each node sets it, if the leader is not at the address that the user gave.
  std::optional<std::string> master_addr{};
};

struct Signal {
  int signal = 0;  // 0 sets the order and sends no signal.
  StopOrder order = StopOrder::kNone;
};

struct StatusRequest {
  std::uint64_t id = 0;
  bool wants_stacks = false;
  std::optional<int> only_of{};  // The one rank whose stack is wanted.
};

// How an attempt has ended. If `exit_code` is set, the job has ended too.
struct Ending {
  std::optional<int> exit_code{};
  std::optional<int> culprit{};
  bool is_hang = false;
  std::optional<std::string> headline{};
  std::optional<std::string> summary{};
  std::optional<std::string> restart{};  // The reason for the restart, if one follows.
  std::vector<std::string> said{};       // For `ddplaunch check`: each rank's messages.
};

using ClusterMessage =
    std::variant<Hello, Join, Welcome, Refusal, Heartbeat, RankExited, StopRequested, CannotStart,
                 Query, StatusReply, Notice, Start, Signal, StatusRequest, Ending, Introduction,
                 Admitted, Redirect, Vote>;

// One line of JSON with its newline.
std::string encode_for_cluster(const ClusterMessage& message);
// Nothing if `line` is not a message.
std::optional<ClusterMessage> decode_from_cluster(std::string_view line);

}  // namespace ddplaunch::proto
