#include "launcher/process/attempt.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <sstream>

#include "common/error.h"
#include "common/loopback.h"
#include "proto/error_file.h"

namespace ddplaunch {
namespace {

Error start_error(int rank, const Program& program, const std::error_code& error) {
  if (error.value() == ENOENT || error.value() == ENOEXEC || error.value() == EACCES) {
    return Error(kExitCannotRun,
                 "cannot run {}: {}. A script's first line must be #! and the path of an "
                 "interpreter, with a Unix line ending.",
                 program.executable.string(), error.message());
  }
  return Error(kExitLauncherFailed,
               "cannot start rank {}: {}. Lower --nproc, or raise the limits that ulimit -a shows.",
               rank, error.message());
}

// What c10d, Gloo and NCCL say when it is another rank that has gone or is stuck.
bool tells_of_a_lost_peer(std::string_view text) {
  static constexpr std::array kPhrases{
      "gloo/transport/", "Connection closed by peer", "DistNetworkError",          "DistStoreError",
      "ncclRemoteError", "remote process exited",     "Watchdog caught collective"};
  return std::ranges::any_of(
      kPhrases, [&](const char* phrase) { return text.find(phrase) != std::string_view::npos; });
}

}  // namespace

Attempt::Attempt(const Setting& setting, int number)
    : setting_(setting),
      number_(number),
      board_(proto::ProgressBoard::create(setting.job.plan.ranks)) {
  const JobSpec& job = setting.job;
  // Rank 0 of a trainer adopts this socket: no other process can take the port first, and early
  // ranks queue on it and need not retry. Any other program binds the port for itself.
  Listener store = listen_on_loopback(job.line.naming.master_port);
  if (!job.program.is_trainer) store.socket = {};
  for (int rank = 0; rank < job.plan.ranks; ++rank) {
    const FileDescriptor socket = std::move(store.socket);  // Empty from rank 1 on.
    try {
      start_rank(rank, store.port, socket);
    } catch (const std::system_error& error) {
      throw start_error(rank, job.program, error.code());
    }
  }
}

void Attempt::start_rank(int rank, std::uint16_t store_port, const FileDescriptor& store_socket) {
  const JobSpec& job = setting_.job;
  Rank& started = ranks_.emplace_back();
  started.error_file = setting_.layout.create_error_file_path(number_, rank);
  Spawn what{.command = rank_command(job, rank),
             .variables = rank_variables(job, rank, {number_, store_port, started.error_file}),
             .cpus = job.plan.places.at(static_cast<std::size_t>(rank)).cpus};
  what.variables.insert(job.environment.begin(), job.environment.end());

  std::array<FileDescriptor, 2> outputs;
  for (const Channel channel : {kStdout, kStderr}) {
    started.captures.at(channel) = std::make_shared<Capture>(
        setting_.io, setting_.output, channel, setting_.layout.route(number_, rank, channel),
        job.plan.ranks == 1);
    outputs.at(channel) = started.captures.at(channel)->start();
  }
  what.stdout_fd = outputs[kStdout].get();
  what.stderr_fd = outputs[kStderr].get();

  FileDescriptor report_writer;
  if (job.program.is_trainer) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
      throw std::system_error(errno, std::generic_category());
    }
    started.reports = FileDescriptor(ends[0]);
    report_writer = FileDescriptor(ends[1]);
  }
  const auto hand_down = [&](const char* variable, const FileDescriptor& fd) {
    what.variables.erase(variable);
    if (!fd || !job.program.is_trainer) return;
    what.variables[variable] = std::to_string(fd.get());
    what.handed_down_fds.push_back(fd.get());
  };
  hand_down(kReportFdVariable, report_writer);
  hand_down(kStoreFdVariable, store_socket);
  hand_down(kProgressFdVariable, board_.memory());

  started.pid = spawn(what, setting_.inheritance);
  live_[started.pid] = rank;
}

std::optional<int> Attempt::rank_of(pid_t pid) const {
  const auto found = live_.find(pid);
  return found == live_.end() ? std::nullopt : std::optional(found->second);
}

RankExited Attempt::note_exit(int rank, int wait_status) {
  Rank& ended = at(rank);
  ended.exited = true;
  live_.erase(ended.pid);
  for (const auto& capture : ended.captures) capture->drain();

  RankExited exit{.rank = rank,
                  .code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
                  .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
                  .report = read_report(ended),
                  .saves_on_stop = board_.saves(rank).possible};
  if (!exit.failed()) return exit;
  exit.stderr_tail = ended.captures[kStderr]->tail();
  if (!setting_.job.program.is_trainer) {
    exit.report = proto::read_error_file(ended.error_file);
    // The traceback of an earlier exception, which this one was raised in, may say it too.
    exit.lost_a_peer = tells_of_a_lost_peer(exit.report ? exit.report->stack + exit.report->message
                                                        : exit.stderr_tail);
    return exit;
  }
  exit.step = board_.read(rank).step;
  if (exit.signal != SIGTERM && exit.signal != SIGKILL) {
    exit.crash_stack = take_stack(rank).value_or("");
  }
  exit.lost_a_peer = exit.report ? exit.report->caused_by_peer
                                 : exit.signal == SIGABRT && tells_of_a_lost_peer(exit.stderr_tail);
  if (exit.report && exit.lost_a_peer) exit.report->culprit = rank_behind(rank);
  return exit;
}

std::optional<proto::Failure> Attempt::read_report(Rank& rank) const {
  if (!setting_.job.program.is_trainer) return std::nullopt;
  std::string text(2 * proto::kMaxLineBytes, '\0');
  const ssize_t size = read(rank.reports.get(), text.data(), text.size());
  std::istringstream lines(text.substr(0, static_cast<std::size_t>(std::max<ssize_t>(size, 0))));
  for (std::string line; std::getline(lines, line);) {
    if (auto message = proto::decode(line)) rank.messages.push_back(std::move(*message));
  }
  const auto failures = proto::all_of_type<proto::Failure>(rank.messages);
  return failures.empty() ? std::nullopt : std::optional(failures.back());
}

// A rank that had not come to the collective in which this one gave up.
std::optional<int> Attempt::rank_behind(int rank) const {
  const Hang hang = find_laggards(live_ranks());
  if (hang.laggards.empty()) return std::nullopt;
  const RankState& last = hang.laggards.front();
  const bool is_behind = last.stopped || last.progress.calls < board_.read(rank).calls;
  return is_behind ? std::optional(last.rank) : std::nullopt;
}

void Attempt::finish() {
  live_.clear();  // A rank that we gave up on may have been reaped since, and its id reused.
  for (const Rank& rank : ranks_) {
    for (const auto& capture : rank.captures) capture->finish();
  }
}

// The ids in live_ are those of children that we have not reaped, so none can name a stranger.
void Attempt::ask_to_stop(int signal, proto::Order order) const {
  for (const auto& [pid, rank] : live_) board_.give_order(rank, order);
  for (const auto& [pid, rank] : live_) {
    kill(-pid, signal);
    if (at(rank).stopped) kill(-pid, SIGCONT);
  }
}

void Attempt::notify(int signal) const {
  for (const auto& [pid, rank] : live_) kill(pid, signal);
}

void Attempt::request_stack(int rank) const {
  take_stack(rank);  // One that came too late for an earlier request.
  const Rank& asked = at(rank);
  if (live_.contains(asked.pid) && setting_.job.program.is_trainer) {
    syscall(SYS_tgkill, asked.pid, asked.pid, proto::kStackSignal);
  }
}

bool Attempt::is_output_blocked(int rank) const {
  return std::ranges::any_of(at(rank).captures, &Capture::is_held_up);
}

std::vector<RankState> Attempt::live_ranks() const {
  std::vector<RankState> states;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (!at(rank).exited) states.push_back({rank, board_.read(rank), at(rank).stopped});
  }
  return states;
}

std::optional<std::uint64_t> Attempt::progress() const {
  std::uint64_t moves = ranks_.size() - live_.size();
  bool any_is_stopped = false;
  for (const auto& [rank, progress, stopped] : live_ranks()) {
    moves += progress.calls + progress.beats;
    any_is_stopped = any_is_stopped || stopped;
  }
  // Of another program we know only whether it is stopped.
  return setting_.job.program.is_trainer || any_is_stopped ? std::optional(moves) : std::nullopt;
}

std::vector<proto::RankStatus> Attempt::status() const {
  std::vector<proto::RankStatus> all;
  for (const Rank& rank : ranks_) {
    proto::RankStatus status{.rank = static_cast<int>(all.size()),
                             .pid = rank.pid,
                             .device = setting_.job.plan.places.at(all.size()).device,
                             .state = "running"};
    if (setting_.job.program.is_trainer) {
      const proto::Progress progress = board_.read(status.rank);
      status.step = progress.step;
      if (progress.calls > 0) status.collective = progress.last_call;
      if (progress.waiting) status.state = "waiting";
    }
    if (rank.stopped) status.state = "stopped";
    if (rank.exited) status.state = "exited";
    all.push_back(std::move(status));
  }
  return all;
}

std::vector<std::vector<proto::Message>> Attempt::take_messages() {
  std::vector<std::vector<proto::Message>> all;
  for (Rank& rank : ranks_) {
    read_report(rank);  // Of one that not even SIGKILL has ended.
    all.push_back(std::move(rank.messages));
  }
  return all;
}

}  // namespace ddplaunch
