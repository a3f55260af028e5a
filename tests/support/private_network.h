#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/support/scratch_dir.h"

// Moves the test's process into a network of its own, in which nothing leads outside. Without the
// rights or the programs for that the test is skipped, unless REQUIRE_CLUSTER_TESTS is set.
class PrivateNetwork : public testing::Test {
 protected:
  using Words = std::vector<std::string>;

  explicit PrivateNetwork(Words programs_needed = {}) : programs_(std::move(programs_needed)) {}
  void SetUp() override;
  static bool is_ready() { return !IsSkipped() && !HasFailure(); }

  // Throws with the output if it fails.
  static std::string run(const Words& command);
  // What /etc/hosts says, beside localhost.
  void name_hosts(const std::string& lines) const;

  // Hosts on one switch. Host N is called hostN, and has 10.9.0.1N and fd09::1N.
  void add_hosts(int count) const;
  static Words on_host(int host, const Words& command);
  // Its packets vanish, and nothing says so.
  static void cut_off(int host);
  static void reconnect(int host);

  ScratchDir scratch_;

 private:
  Words programs_;
};
