#include "tests/support/job.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>
#include <stdexcept>
#include <utility>

#include "tests/support/scratch_dir.h"

namespace {

constexpr int kDeadlineMs = 120'000;

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(ddplaunch::Variables variables) {
  // So that a test sees its own jobs, and never the user's.
  static const ScratchDir state;
  variables.emplace("DDPLAUNCH_STATE_DIR", state.path());
  variables.emplace("DDPLAUNCH_PROGRESS", "off");  // Its lines would come only on a slow machine.
  for (const auto& [name, value] : ddplaunch::process_environment()) {
    const bool steers = name.starts_with("DDPLAUNCH_") || name.starts_with("SLURM_") ||
                        name.starts_with("PET_") || name.starts_with("MALLOC_") ||
                        name == "OMP_NUM_THREADS" || name == "RANK" || name == "WORLD_SIZE" ||
                        name == "CUDA_VISIBLE_DEVICES";
    if (!steers) variables.emplace(name, value);
  }
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.emplace_back(name).append("=").append(value);
  return entries;
}

}  // namespace

Job::Job(const std::vector<std::string>& command, const ddplaunch::Variables& variables) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot make a pipe");
  pipe_ = ddplaunch::FileDescriptor(ends[0]);
  const ddplaunch::FileDescriptor writer(ends[1]);

  posix_spawn_file_actions_t actions{};
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, writer.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, writer.get(), STDERR_FILENO);
  // Tests that were started in the background inherit SIGINT as ignored.
  posix_spawnattr_t attributes{};
  posix_spawnattr_init(&attributes);
  sigset_t all{};
  sigfillset(&all);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);

  std::vector<std::string> words = command;
  std::vector<std::string> entries = environment_with(variables);
  const int error = posix_spawnp(&pid_, words[0].c_str(), &actions, &attributes,
                                 pointers_to(words).data(), pointers_to(entries).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::runtime_error("cannot run " + words[0]);
}

Job::~Job() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Job::read_more() {
  pollfd readable{.fd = pipe_.get(), .events = POLLIN, .revents = 0};
  if (poll(&readable, 1, kDeadlineMs) != 1) throw std::runtime_error("the job hangs:\n" + output_);
  std::array<char, 4096> buffer{};
  const ssize_t size = read(pipe_.get(), buffer.data(), buffer.size());
  if (size > 0) output_.append(buffer.data(), static_cast<std::size_t>(size));
  return size > 0;
}

std::string Job::await(const std::string& text, int times) {
  while (count_of(output_, text) < times) {
    if (!read_more()) throw std::runtime_error("the job ended before '" + text + "':\n" + output_);
  }
  return output_;
}

void Job::signal(int signal) const {
  if (pid_ > 0) kill(pid_, signal);
}

JobResult Job::finish() {
  while (read_more()) continue;
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  JobResult result{.code = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
                   .output = output_,
                   .summary = ""};
  if (const auto start = output_.find("ddplaunch: finished after"); start != std::string::npos) {
    auto end = output_.find('\n', start) + 1;
    while (end < output_.size() && output_[end] == ' ') end = output_.find('\n', end) + 1;
    result.summary = output_.substr(start, end - start);
    result.output.erase(start, end - start);
  }
  return result;
}

std::string built(const std::string& path_in_build_tree) {
  return DDPLAUNCH_BUILD_DIR "/" + path_in_build_tree;
}

std::vector<std::string> ddplaunch_with(const std::vector<std::string>& arguments) {
  std::vector<std::string> command{built("bin/ddplaunch"), "--device", "cpu"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

JobResult launch(const std::vector<std::string>& arguments, const ddplaunch::Variables& variables) {
  return Job(ddplaunch_with(arguments), variables).finish();
}

std::vector<std::string> shell_ranks(int ranks, const std::string& script,
                                     std::vector<std::string> flags) {
  flags.insert(flags.end(), {"--nproc", std::to_string(ranks), "sh", "-c", script});
  return flags;
}

long number_after(const std::string& text, const std::string& label) {
  const auto start = text.find(label);
  if (start == std::string::npos) throw std::runtime_error("no '" + label + "' in:\n" + text);
  return std::stol(text.substr(start + label.size()));
}

pid_t parent_of(pid_t child) {
  std::string word;
  std::ifstream status("/proc/" + std::to_string(child) + "/status");
  while (status >> word && word != "PPid:") continue;
  pid_t parent = 0;
  status >> parent;
  return parent;
}

int count_of(const std::string& text, const std::string& part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

void expect_refusal(const JobResult& result, int code, const std::vector<std::string>& parts) {
  EXPECT_EQ(result.code, code) << result.output;
  EXPECT_LE(count_of(result.output, "\n"), 5) << result.output;
  for (const std::string& part : parts) EXPECT_THAT(result.output, testing::HasSubstr(part));
}
