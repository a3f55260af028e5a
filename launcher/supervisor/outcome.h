#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/supervisor/hang.h"
#include "proto/messages.h"

namespace ddplaunch {

struct RankExited {
  int rank = 0;
  int code = 0;    // If it exited by itself.
  int signal = 0;  // If a signal ended it.
  std::optional<proto::Failure> report{};
  bool saves_on_stop = false;  // A trainer that has opened checkpoints.
  bool lost_a_peer = false;    // By its report or its last words, it failed because another had.
  std::optional<std::int64_t> step{};
  std::string stderr_tail{};
  std::string crash_stack{};
  bool after_our_signal = false;  // The Supervisor sets this.

  bool failed() const { return code != 0 || signal != 0; }
};

// Why an attempt ended. With none of the first three set, it succeeded.
struct Outcome {
  std::optional<RankExited> blamed{};  // The failure whose code is the job's.
  std::optional<int> stop_signal{};
  std::optional<Hang> hang{};
  std::vector<RankExited> exits{};  // In the order in which they came.

  // Every rank has stopped with the job's state saved.
  bool is_saved() const;
  // The ranks were to save at their next step, but have come to the end of their work.
  bool has_outrun_the_stop() const;
  int exit_code() const;
  // Not always the blamed rank, which may only have been the one to notice.
  std::optional<int> root_cause() const;
  bool is_worth_retrying() const;
};

}  // namespace ddplaunch
