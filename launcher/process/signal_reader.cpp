#include "launcher/process/signal_reader.h"

namespace ddplaunch {
namespace {

int open_signals(const std::set<int>& signals) {
  sigset_t set{};
  sigemptyset(&set);
  sigaddset(&set, SIGCHLD);
  for (const int signal : signals) sigaddset(&set, signal);
  return signalfd(-1, &set, SFD_CLOEXEC);
}

}  // namespace

SignalReader::SignalReader(boost::asio::io_context& io, FrontLink front, Listeners listeners)
    : listeners_(std::move(listeners)),
      signal_socket_(io, front.signal_socket.release()),
      signals_(io, open_signals(front.signals)) {
  read_forwarded_signals();
  read_signals();
}

void SignalReader::read_forwarded_signals() {
  signal_socket_.async_read_some(boost::asio::buffer(&forwarded_, 1),
                                 [this](const auto& error, std::size_t /*size*/) {
                                   if (error) {
                                     listeners_.on_front_lost();
                                     return;
                                   }
                                   listeners_.on_forwarded(forwarded_);
                                   read_forwarded_signals();
                                 });
}

void SignalReader::read_signals() {
  signals_.async_read_some(boost::asio::buffer(&direct_, sizeof direct_),
                           [this](const auto& error, std::size_t /*size*/) {
                             if (error) return;
                             if (direct_.ssi_signo == SIGCHLD) {
                               listeners_.on_children_changed(static_cast<pid_t>(direct_.ssi_pid));
                             } else {
                               listeners_.on_direct(static_cast<int>(direct_.ssi_signo));
                             }
                             read_signals();
                           });
}

}  // namespace ddplaunch
