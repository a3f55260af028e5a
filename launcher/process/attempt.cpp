#include "launcher/process/attempt.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "proto/messages.h"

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

// Looks for the messages that c10d, Gloo and NCCL print when another rank is gone or stuck.
bool mentions_lost_peer(std::string_view text) {
  static constexpr std::array kPhrases{
      "gloo/transport/", "Connection closed by peer", "DistNetworkError",          "DistStoreError",
      "ncclRemoteError", "remote process exited",     "Watchdog caught collective"};
  return std::ranges::any_of(
      kPhrases, [&](const char* phrase) { return text.find(phrase) != std::string_view::npos; });
}

}  // namespace

Attempt::Attempt(const Config& config, const proto::Start& start, FileDescriptor store,
                 Lasting& lasting)
    : config_(config),
      start_(start),
      status_table_(proto::StatusTable::create(config.job.plan.ranks)) {
  const JobSpec& job = config.job;
  if (start.launcher_serves_store && store) serve_store(std::exchange(store, {}));
  // A trainer inherits the listening socket, so no other process can take the port first, and early
  // ranks queue on it without retrying. Any other program binds the port itself.
  if (!job.program.is_trainer) store = {};
  for (int local_rank = 0; local_rank < job.plan.ranks; ++local_rank) {
    try {
      start_rank(local_rank, std::exchange(store, {}), lasting);
    } catch (const std::system_error& error) {
      throw start_error(start.first_rank + local_rank, job.program, error.code());
    }
  }
}

void Attempt::serve_store(FileDescriptor socket) {
  const JobSpec& job = config_.job;
  Spawn helper{.command = {job.program.store_server, std::string(proto::kServeStoreArgument)},
               .variables = job.environment};
  helper.variables.erase(kSecretVariable);
  store_server_.emplace(config_.io, std::move(socket), std::move(helper), config_.inherited,
                        [&output = config_.output](const std::string& reason) {
                          output.print_notice(fmt::format(
                              "warning: cannot start the store: {}. Raise the limits that ulimit "
                              "-a shows.",
                              reason));
                        });
}

void Attempt::start_rank(int local_rank, const FileDescriptor& store, Lasting& lasting) {
  const JobSpec& job = config_.job;
  const int rank = start_.first_rank + local_rank;
  Rank& started = ranks_.emplace_back();
  started.error_file = config_.layout.create_error_file_path(number(), local_rank);
  Spawn what{.command = rank_command(job, local_rank, start_),
             .variables = rank_variables(job, local_rank, start_, started.error_file),
             .cpus = job.plan.placements.at(static_cast<std::size_t>(local_rank)).cpus};
  what.variables.insert(job.environment.begin(), job.environment.end());
  what.variables.erase(kSecretVariable);  // Programs often print their environment.

  std::array<FileDescriptor, 2> outputs;
  for (const Channel channel : {kStdout, kStderr}) {
    started.captures.at(channel) = std::make_shared<Capture>(
        config_.io, config_.output, channel,
        config_.layout.route(number(), local_rank, rank, channel), job.plan.ranks == 1);
    outputs.at(channel) = started.captures.at(channel)->start();
  }
  if (start_.launcher_serves_store) {  // c10d prints this when it finds that we have the port.
    started.captures[kStderr]->hide_line("USE_AGENT_STORE is enabled so ignoring the error");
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
  const auto pass_fd = [&](const char* variable, const FileDescriptor& fd) {
    what.variables.erase(variable);
    if (!fd || !job.program.is_trainer) return;
    what.variables[variable] = std::to_string(fd.get());
    what.inherited_fds.push_back(fd.get());
  };
  pass_fd(kReportFdVariable, report_writer);
  pass_fd(kStoreFdVariable, store);
  pass_fd(kProgressFdVariable, status_table_.memory());
  pass_fd(kSnapshotFdVariable, lasting.snapshots);

  const auto standby = lasting.standbys.take(local_rank, what);
  started.pid = standby ? *standby : spawn(what, config_.inherited);
  live_[started.pid] = rank;
}

std::optional<int> Attempt::rank_of(pid_t pid) const {
  const auto found = live_.find(pid);
  return found == live_.end() ? std::nullopt : std::optional(found->second);
}

void Attempt::note_stopped(int rank, bool stopped) {
  at(rank).stopped = stopped;
  ++at(rank).stops_and_starts;
}

RankExited Attempt::note_exit(int rank, int wait_status) {
  Rank& ended = at(rank);
  ended.exited = true;
  live_.erase(ended.pid);
  for (const auto& capture : ended.captures) capture->drain();

  const auto failures = proto::all_of_type<proto::Failure>(proto::decode_lines(messages_of(rank)));
  RankExited exit{.rank = rank,
                  .code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
                  .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
                  .report = failures.empty() ? std::nullopt : std::optional(failures.back()),
                  .saves_on_stop = status_table_.checkpoint_status(local_rank_of(rank)).possible,
                  .progress = status_table_.read(local_rank_of(rank)),
                  .said = config_.job.line.check ? ended.messages : ""};
  if (!exit.failed()) return exit;
  exit.stderr_tail = ended.captures[kStderr]->tail();
  if (!config_.job.program.is_trainer) {
    exit.report = proto::read_error_file(ended.error_file);
    // Search the stack too: the phrase may be in an earlier exception that led to this one.
    exit.lost_a_peer = mentions_lost_peer(exit.report ? exit.report->stack + exit.report->message
                                                      : exit.stderr_tail);
    return exit;
  }
  exit.step = exit.progress.step;
  if (exit.signal != SIGTERM && exit.signal != SIGKILL) {
    exit.crash_stack = take_stack(rank).value_or("");
  }
  exit.lost_a_peer = exit.report ? exit.report->caused_by_peer
                                 : exit.signal == SIGABRT && mentions_lost_peer(exit.stderr_tail);
  return exit;
}

const std::string& Attempt::messages_of(int rank) {
  Rank& sender = at(rank);
  if (!sender.reports) return sender.messages;
  std::string text(2 * proto::kMaxLineBytes, '\0');
  const ssize_t size = read(sender.reports.get(), text.data(), text.size());
  return sender.messages.append(text, 0, static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
}

void Attempt::finish() {
  live_.clear();  // A rank that we gave up on may have been reaped since, and its id reused.
  for (const Rank& rank : ranks_) {
    for (const auto& capture : rank.captures) capture->finish();
  }
}

// The pids in live_ are children that we have not reaped, so no unrelated process can have them.
void Attempt::ask_to_stop(const proto::Signal& signal) const {
  for (const auto& [pid, rank] : live_) {
    status_table_.set_stop_order(local_rank_of(rank), signal.order);
  }
  if (signal.signal == 0) return;
  for (const auto& [pid, rank] : live_) {
    kill(-pid, signal.signal);
    if (at(rank).stopped) kill(-pid, SIGCONT);
  }
}

void Attempt::notify(int signal) const {
  for (const auto& [pid, rank] : live_) kill(pid, signal);
}

void Attempt::request_stack(int rank) const {
  take_stack(rank);  // Discards a stack that came too late for an earlier request.
  const Rank& asked = at(rank);
  if (live_.contains(asked.pid) && config_.job.program.is_trainer) {
    syscall(SYS_tgkill, asked.pid, asked.pid, proto::kStackSignal);
  }
}

std::vector<proto::RankDetails> Attempt::rank_details() const {
  const JobSpec& job = config_.job;
  std::vector<proto::RankDetails> all;
  for (const Rank& rank : ranks_) {
    const auto local_rank = static_cast<int>(all.size());
    proto::Progress progress = status_table_.read(local_rank);
    progress.beats += rank.stops_and_starts;
    proto::RankStatus status{.rank = start_.first_rank + local_rank,
                             .pid = rank.pid,
                             .device = job.plan.placements.at(all.size()).device,
                             .state = progress.waiting ? "waiting" : "running"};
    if (job.program.is_trainer) status.step = progress.step;
    if (progress.calls > 0) status.collective = progress.last_call;
    if (job.line.cluster.spans_nodes()) status.host = host_name();
    if (rank.stopped) status.state = "stopped";
    if (rank.exited) status.state = "exited";
    all.push_back({.status = std::move(status),
                   .progress = std::move(progress),
                   .output_is_blocked = std::ranges::any_of(rank.captures, &Capture::is_blocked)});
  }
  return all;
}

std::vector<proto::RankStatus> Attempt::status() const {
  std::vector<proto::RankStatus> all;
  for (proto::RankDetails& details : rank_details()) all.push_back(std::move(details.status));
  return all;
}

}  // namespace ddplaunch
