#pragma once

#include <string>
#include <vector>

#include "common/network.h"
#include "tests/integration/resumable_job.h"

// Launchers of one job, which meet on loopback unless the flags say otherwise.
class Launchers {
 public:
  using Words = std::vector<std::string>;

  explicit Launchers(const std::string& nodes, Words flags = {}) : flags_(std::move(flags)) {
    flags_.insert(flags_.begin(), {"--nnodes", nodes, "--master-addr", "127.0.0.1", "--master-port",
                                   std::to_string(port_)});
  }

  std::uint16_t port() const { return port_; }

  // A negative `node` gets its rank on arrival.
  Words command(int node, const Words& arguments) const {
    Words words = flags_;
    if (node >= 0) words.insert(words.end(), {"--node-rank", std::to_string(node)});
    words.insert(words.end(), arguments.begin(), arguments.end());
    return ddplaunch_with(words);
  }

  Job start(int node, const Words& arguments, const ddplaunch::Variables& variables = {}) const {
    return Job(command(node, arguments), variables);
  }

 private:
  std::uint16_t port_ = ddplaunch::listen_on_loopback(0).port;
  Words flags_;
};

// Both must end with `code`, and say all of `parts`.
inline void expect_both(Job& one, Job& other, int code, const std::vector<std::string>& parts) {
  expect_ending(one.finish(), code, parts);
  expect_ending(other.finish(), code, parts);
}
