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

// Messages between the launchers of a job and its leader, which runs on node 0. Node 0 uses the
// same messages with its own leader. Ranks are global. Member names are JSON keys: do not rename.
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
                 Query, StatusReply, Notice, Start, Signal, StatusRequest, Ending>;

// One line of JSON with its newline.
std::string encode_for_cluster(const ClusterMessage& message);
// Nothing if `line` is not a message.
std::optional<ClusterMessage> decode_from_cluster(std::string_view line);

}  // namespace ddplaunch::proto
