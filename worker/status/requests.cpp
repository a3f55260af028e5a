#include "worker/status/requests.h"

#include <array>
#include <atomic>
#include <csignal>

namespace ddplaunch::requests {
namespace {

struct Requests {
  proto::StatusTable table;
  int slot;
  pid_t pid = getpid();
  std::array<struct sigaction, NSIG> earlier_actions{};
  std::atomic<int> stop_signal = 0;
  std::atomic<bool> save_signal = false;
  std::atomic<bool> ignores_signals = false;
  std::uint64_t requests_taken = 0;
};
Requests* received = nullptr;  // Never freed, as a signal may come at any time.

void note_signal(int signal, siginfo_t* info, void* context) {
  const struct sigaction& earlier = received->earlier_actions.at(static_cast<std::size_t>(signal));
  const bool is_trainers = earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN;
  // A child process of the trainer inherits the handler, but takes no steps.
  bool must_die = getpid() != received->pid;
  if (signal == SIGUSR1) {
    received->save_signal = true;
  } else {
    const bool is_second_ctrl_c =
        received->stop_signal.exchange(signal) == SIGINT && signal == SIGINT;
    const proto::StopOrder order = received->table.stop_order(received->slot);
    // The launcher counts Ctrl-Cs itself. A scheduler may send a signal that the launcher repeats.
    must_die = must_die || order == proto::StopOrder::kAbandon ||
               (is_second_ctrl_c && order != proto::StopOrder::kSaveAndStop);
  }
  if (is_trainers && (earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(signal, info, context);
  } else if (is_trainers) {
    earlier.sa_handler(signal);
  } else if (must_die && signal != SIGUSR1 && !received->ignores_signals) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

}  // namespace

void listen(const StatusReporter& status) {
  if (received != nullptr) return;
  received = new Requests{.table = status.table(), .slot = status.slot()};
  struct sigaction action{};
  action.sa_sigaction = note_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) {
    struct sigaction& earlier = received->earlier_actions.at(static_cast<std::size_t>(signal));
    sigaction(signal, nullptr, &earlier);
    // A signal that nohup ignores stays ignored. USR1 was ignored by our own tune_process.
    if (earlier.sa_handler != SIG_IGN || signal == SIGUSR1) sigaction(signal, &action, nullptr);
  }
  received->table.set_checkpoint_status(received->slot, {.possible = true});
}

bool stop_is_asked() {
  return received->stop_signal != 0 ||
         received->table.stop_order(received->slot) == proto::StopOrder::kSaveAndStop;
}

bool regroup_is_asked() {
  return received->table.stop_order(received->slot) == proto::StopOrder::kSaveAndRegroup;
}

bool save_is_asked() {
  return received->save_signal ||
         received->table.saves_requested(received->slot) != received->requests_taken;
}

std::function<void()> begin_to_serve(std::int64_t step) {
  received->save_signal = false;
  received->requests_taken = received->table.saves_requested(received->slot);
  return [saves = proto::CheckpointStatus{
              .possible = true, .served = received->requests_taken, .step = step}] {
    received->table.set_checkpoint_status(received->slot, saves);
  };
}

void decline() { begin_to_serve(proto::CheckpointStatus::kDeclined)(); }

void ignore_from_now_on() {
  if (received != nullptr) received->ignores_signals = true;
}

}  // namespace ddplaunch::requests
