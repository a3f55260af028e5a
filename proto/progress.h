#pragma once

#include <csignal>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/file_descriptor.h"

namespace ddplaunch::proto {

// Has a worker post its stack. A process that does not handle this signal ignores it.
inline constexpr int kStackSignal = SIGURG;

// How far one rank has come.
struct Progress {
  std::uint64_t calls = 0;  // Collectives begun.
  std::string last_call{};
  bool waiting = false;  // For the others, in a collective.
  std::int64_t step = 0;
  std::uint64_t beats = 0;  // Other signs of life.
  // The first collective whose input the rank's GPU has not computed yet. 0 if there is none.
  std::uint64_t unreached_call = 0;

  // The collectives that both the host and its GPU have come to.
  std::uint64_t calls_reached() const { return unreached_call > 0 ? unreached_call - 1 : calls; }
};

// How far the training has come, for people to read.
struct Course {
  std::int64_t step = 0;
  std::optional<std::int64_t> epoch{};  // From 0.
  std::optional<std::int64_t> epochs{};
  std::optional<double> fraction{};
  std::optional<double> seconds_left{};
  bool is_of_epoch = false;  // Those two are the epoch's, as the run's end is not known.
  std::optional<double> samples_per_second{};
  std::optional<double> steps_per_second{};
};

// What the launcher wants of a rank. A signal follows each but the first two.
enum class Order : std::uint8_t {
  kNone,
  kSaveAndRegroup,  // A node is waiting to be taken in. It is to cost no step.
  kSaveAndStop,
  kAbandon,  // A rank has failed or hangs, so there can be no save.
};

// A rank's answer to the launcher's requests for a checkpoint.
struct Saves {
  static constexpr std::int64_t kDeclined = -1;

  bool possible = false;     // Its trainer has opened checkpoints.
  std::uint64_t served = 0;  // How many requests a checkpoint on disk has met.
  std::int64_t step = 0;     // That checkpoint's, or kDeclined.
};

// Memory that a launcher shares with its workers, with a seat for each. A worker notes its progress
// with a few stores, and the launcher can read it even when that worker is stuck or dead.
class ProgressBoard {
 public:
  static ProgressBoard create(int seats);
  static ProgressBoard open(FileDescriptor memory, int seats);

  const FileDescriptor& memory() const { return *memory_; }

  // Each field has one writer at a time. Calls are numbered from 1, and this returns the number.
  std::uint64_t begin_call(int seat, std::string_view call) const;
  void set_waiting(int seat, bool waiting) const;
  void set_unreached_call(int seat, std::uint64_t number) const;
  void set_step(int seat, std::int64_t step) const;
  void beat(int seat) const;
  void post_stack(int seat, std::string_view stack) const;
  void post_course(int seat, const Course& course) const;
  // A line for each. Those that there is no room for are left out.
  void post_metrics(int seat, std::string_view lines) const;

  // The launcher writes these, and a signal handler may read them.
  void give_order(int seat, Order order) const;
  Order order(int seat) const;
  // Returns the number of requests so far.
  std::uint64_t request_save(int seat) const;
  std::uint64_t saves_requested(int seat) const;
  // Whether the launcher is showing the seat's course and metrics on a terminal.
  void set_on_show(int seat, bool on_show) const;
  bool is_on_show(int seat) const;

  void set_saves(int seat, const Saves& saves) const;
  Saves saves(int seat) const;

  Progress read(int seat) const;
  // Nothing if the seat has not come to that call, or is far past it.
  std::optional<std::string> call_at(int seat, std::uint64_t number) const;
  // Nothing before the first, or if it is being written just now.
  std::optional<Course> course(int seat) const;
  std::optional<std::string> metrics(int seat) const;
  // The latest stack, once.
  std::optional<std::string> take_stack(int seat) const;

 private:
  struct Seat;

  ProgressBoard(FileDescriptor memory, int seats);
  Seat& at(int seat) const;

  // Copies share these.
  std::shared_ptr<const FileDescriptor> memory_;
  std::shared_ptr<void> mapping_;
};

}  // namespace ddplaunch::proto
