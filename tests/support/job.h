#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "common/environment.h"
#include "common/file_descriptor.h"

struct JobResult {
  int code = 0;        // Negative if a signal ended the process.
  std::string output;  // stdout and stderr, as they came, without the closing summary.
  std::string summary;
};

// A real process. Every wait has a deadline, at which it throws with the output so far.
class Job {
 public:
  // `variables` are added to ours, from which those that steer a job have been taken out.
  explicit Job(const std::vector<std::string>& command, const ddplaunch::Variables& variables = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  // Returns the output once `text` is in it `times` times.
  std::string await(const std::string& text, int times = 1);
  pid_t pid() const { return pid_; }
  void signal(int signal) const;
  // Waits for the process, and for every other that holds its output.
  JobResult finish();

 private:
  bool read_more();

  pid_t pid_ = 0;
  ddplaunch::FileDescriptor pipe_;
  std::string output_;
};

std::string built(const std::string& path_in_build_tree);

// ddplaunch with these arguments, on CPUs unless they say otherwise.
std::vector<std::string> ddplaunch_with(const std::vector<std::string>& arguments);
JobResult launch(const std::vector<std::string>& arguments,
                 const ddplaunch::Variables& variables = {});

// The same for ranks that run a shell script.
std::vector<std::string> shell_ranks(int ranks, const std::string& script,
                                     std::vector<std::string> flags = {});

// 0 if the process is gone.
pid_t parent_of(pid_t child);

// The whole number that follows the first `label` in `text`.
long number_after(const std::string& text, const std::string& label);
int count_of(const std::string& text, const std::string& part);

// The job must have ended with `code`, and in at most five lines that hold all of `parts`.
void expect_refusal(const JobResult& result, int code, const std::vector<std::string>& parts);
