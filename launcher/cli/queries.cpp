// ddplaunch status, logs, stacks, checkpoint, stop and wait.

#include <fmt/ranges.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <sstream>

#include "common/error.h"
#include "launcher/cli/commands.h"
#include "launcher/daemon/job_directory.h"
#include "launcher/report/job_text.h"

namespace ddplaunch {
namespace {

using proto::JobStatus;
using proto::Request;

constexpr int kReplyTimeoutMs = 15'000;
constexpr int kNoTimeout = -1;

// Empty if the job no longer listens.
FileDescriptor send_request(const JobDirectory& job, Request request) {
  FileDescriptor socket = job.connect();
  const std::string line = proto::encode_request(request);
  const bool sent =
      socket && send(socket.get(), line.data(), line.size(), MSG_NOSIGNAL) == std::ssize(line);
  return sent ? std::move(socket) : FileDescriptor();
}

bool is_readable(const FileDescriptor& socket, int within_ms) {
  pollfd readable{.fd = socket.get(), .events = POLLIN, .revents = 0};
  return poll(&readable, 1, within_ms) > 0;
}

void copy_answer(const FileDescriptor& socket, std::ostream& to, int timeout_ms) {
  std::array<char, std::size_t{64} << 10U> buffer{};
  while (socket && is_readable(socket, timeout_ms)) {
    const ssize_t size = read(socket.get(), buffer.data(), buffer.size());
    if (size <= 0) return;
    to.write(buffer.data(), size).flush();
  }
}

std::string ask(const JobDirectory& job, Request request, int timeout_ms) {
  std::ostringstream answer;
  copy_answer(send_request(job, request), answer, timeout_ms);
  return answer.str();
}

// Nothing for a job that has ended and left no record.
std::optional<JobStatus> status_of(const JobDirectory& job) {
  if (auto status = proto::decode_status(ask(job, Request::kStatus, kReplyTimeoutMs))) {
    return status;
  }
  const bool lives = job.has_live_job();
  auto saved = job.saved_status();
  if (saved && !saved->exit_code && !lives) saved->state = "lost";
  return saved;
}

JobDirectory find_job(const std::optional<std::string>& id, const Variables& environment) {
  std::vector<JobDirectory> jobs = JobDirectory::list(environment);
  if (id) {
    std::erase_if(jobs, [&](const JobDirectory& job) { return !job.id().starts_with(*id); });
  } else if (std::ranges::any_of(jobs, &JobDirectory::has_live_job)) {
    std::erase_if(jobs, [](const JobDirectory& job) { return !job.has_live_job(); });
  }
  if (jobs.size() == 1) return std::move(jobs.front());
  if (jobs.empty()) {
    throw Error(kExitUsage,
                "you have no job{} on this host. ddplaunch status lists those that you have.",
                id ? fmt::format(" '{}'", *id) : "");
  }
  throw Error(kExitUsage, "that could mean any of {} jobs. Give an id from ddplaunch status.",
              jobs.size());
}

Error unanswered(const JobDirectory& job) {
  return Error(kExitLauncherFailed,
               "job {} does not answer: it has ended, its launcher is suspended or was killed, or "
               "too many others are asking.",
               job.id());
}

void print_status(const JobQuery& query, const Variables& environment) {
  std::vector<JobStatus> found;
  if (query.job) {
    const JobDirectory job = find_job(query.job, environment);
    auto status = status_of(job);
    if (!status) throw unanswered(job);
    found.push_back(std::move(*status));
  } else {
    for (const JobDirectory& job : JobDirectory::list(environment)) {
      if (auto status = status_of(job)) found.push_back(std::move(*status));
    }
    std::ranges::sort(found, {}, &JobStatus::started);
  }
  if (query.json) {
    for (const JobStatus& status : found) std::cout << proto::encode_status(status);
  } else {
    std::cout << (query.job ? describe_job(found.front()) : list_jobs(found));
  }
}

// A detached job's full output is in a file. For other jobs, the daemon keeps the latest part.
void print_logs(const JobDirectory& job, bool follow) {
  std::ifstream file(job.output_file(), std::ios::binary);
  if (!file) {
    const FileDescriptor socket = send_request(job, follow ? Request::kFollowLogs : Request::kLogs);
    if (!socket) throw unanswered(job);
    copy_answer(socket, std::cout, follow ? kNoTimeout : kReplyTimeoutMs);
    return;
  }
  for (bool goes_on = true; goes_on;) {
    goes_on = follow && job.has_live_job();
    file.clear();
    if (file.peek() != EOF) std::cout << file.rdbuf() << std::flush;
    if (goes_on) poll(nullptr, 0, 100);
  }
}

JobStatus await_end(const JobDirectory& job, Request request) {
  auto status = proto::decode_status(ask(job, request, kNoTimeout));
  if (!status && request == Request::kStop && job.connect()) throw unanswered(job);
  job.await_end_of_job();
  if (!status) status = job.saved_status();
  if (status && status->exit_code) return *status;
  throw unanswered(job);
}

void await_save(const JobDirectory& job) {
  const auto result = proto::decode_save_result(ask(job, Request::kSave, kNoTimeout));
  if (!result) throw unanswered(job);
  if (!result->step) throw Error("job {} has not saved: {}", job.id(), result->obstacle);
  std::cout << fmt::format("job {} has saved step {}.\n", job.id(), *result->step);
}

}  // namespace

int run_query(const JobQuery& query, const Variables& environment) {
  if (query.verb == JobQuery::kStatus) {
    print_status(query, environment);
    return kExitSuccess;
  }
  const JobDirectory job = find_job(query.job, environment);
  if (query.verb == JobQuery::kLogs) print_logs(job, query.follow);
  if (query.verb == JobQuery::kCheckpoint) await_save(job);
  if (query.verb == JobQuery::kStop) await_end(job, Request::kStop);
  if (query.verb == JobQuery::kStacks) {
    const std::string stacks = ask(job, Request::kStacks, kReplyTimeoutMs);
    if (stacks.empty()) throw unanswered(job);
    std::cout << stacks;
  }
  if (query.verb != JobQuery::kWait) return kExitSuccess;
  const JobStatus last = await_end(job, Request::kWait);
  if (last.summary) std::cerr << *last.summary << '\n';
  return last.exit_code.value_or(kExitLauncherFailed);
}

}  // namespace ddplaunch
