#include "worker/checkpoint/requests.h"

#include <array>
#include <atomic>
#include <csignal>

namespace ddplaunch::requests {
namespace {

struct Inbox {
  proto::StatusTable board;
  int seat;
  pid_t pid = getpid();
  std::array<struct sigaction, NSIG> earlier_actions{};
  std::atomic<int> stop_signal = 0;
  std::atomic<bool> save_signal = false;
  std::atomic<bool> is_deaf = false;
  std::uint64_t requests_taken = 0;
};
Inbox* inbox = nullptr;  // Never freed, as a signal may come at any time.

void note_signal(int signal, siginfo_t* info, void* context) {
  const struct sigaction& earlier = inbox->earlier_actions.at(static_cast<std::size_t>(signal));
  const bool is_trainers = earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN;
  // A child that the trainer has forked has the handler too, and takes no steps.
  bool must_die = getpid() != inbox->pid;
  if (signal == SIGUSR1) {
    inbox->save_signal = true;
  } else {
    const bool is_second_ctrl_c = inbox->stop_signal.exchange(signal) == SIGINT && signal == SIGINT;
    const proto::StopOrder order = inbox->board.stop_order(inbox->seat);
    // The launcher counts Ctrl-Cs itself, and a scheduler may send what the launcher then repeats.
    must_die = must_die || order == proto::StopOrder::kAbandon ||
               (is_second_ctrl_c && order != proto::StopOrder::kSaveAndStop);
  }
  if (is_trainers && (earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(signal, info, context);
  } else if (is_trainers) {
    earlier.sa_handler(signal);
  } else if (must_die && signal != SIGUSR1 && !inbox->is_deaf) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

}  // namespace

void listen(const Lockstep& lockstep) {
  if (inbox != nullptr) return;
  inbox = new Inbox{.board = lockstep.board(), .seat = lockstep.seat()};
  struct sigaction action{};
  action.sa_sigaction = note_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) {
    struct sigaction& earlier = inbox->earlier_actions.at(static_cast<std::size_t>(signal));
    sigaction(signal, nullptr, &earlier);
    // nohup has its way. It is we who have ignored USR1 until now.
    if (earlier.sa_handler != SIG_IGN || signal == SIGUSR1) sigaction(signal, &action, nullptr);
  }
  inbox->board.set_checkpoint_status(inbox->seat, {.possible = true});
}

bool stop_is_asked() {
  return inbox->stop_signal != 0 ||
         inbox->board.stop_order(inbox->seat) == proto::StopOrder::kSaveAndStop;
}

bool regroup_is_asked() {
  return inbox->board.stop_order(inbox->seat) == proto::StopOrder::kSaveAndRegroup;
}

bool save_is_asked() {
  return inbox->save_signal || inbox->board.saves_requested(inbox->seat) != inbox->requests_taken;
}

std::function<void()> begin_to_serve(std::int64_t step) {
  inbox->save_signal = false;
  inbox->requests_taken = inbox->board.saves_requested(inbox->seat);
  return [saves = proto::CheckpointStatus{
              .possible = true, .served = inbox->requests_taken, .step = step}] {
    inbox->board.set_checkpoint_status(inbox->seat, saves);
  };
}

void decline() { begin_to_serve(proto::CheckpointStatus::kDeclined)(); }

void ignore_from_now_on() {
  if (inbox != nullptr) inbox->is_deaf = true;
}

}  // namespace ddplaunch::requests
