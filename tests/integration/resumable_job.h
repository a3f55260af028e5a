#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "proto/checkpoint_listing.h"
#include "proto/manifest.h"
#include "tests/integration/scenario_job.h"
#include "tests/support/scratch_dir.h"

// A directory of checkpoints, and jobs of the scenario `resumable` that use it.
class ResumableRun {
 public:
  using Words = std::vector<std::string>;

  std::filesystem::path directory() const { return scratch_.path() / "runs/a net"; }

  Words arguments(int ranks, Words wishes = {}, const Words& flags = {}) const {
    wishes.insert(wishes.begin(), {"resumable", "dir=" + directory().string()});
    return scenario(ranks, wishes, flags);
  }

  JobResult launch(int ranks, const Words& wishes = {}, const Words& flags = {},
                   const ddplaunch::Variables& variables = {}) const {
    return ::launch(arguments(ranks, wishes, flags), variables);
  }

  JobResult inspect() const {
    return Job({built("bin/ddplaunch"), "inspect", directory()}).finish();
  }

  // Newest first.
  Words names() const {
    Words texts;
    for (const auto& name : list_checkpoints(directory(), ddplaunch::proto::Series::kSteps)) {
      texts.push_back(name.text());
    }
    return texts;
  }

  ddplaunch::proto::Manifest newest() const {
    return ddplaunch::proto::read_manifest(directory() / names().at(0));
  }

  // The checksums cover every bit of the weights, the optimizer, the generators and the rest.
  void expect_same_bits_as(const ResumableRun& other) const {
    EXPECT_EQ(newest().step, other.newest().step);
    EXPECT_TRUE(newest().files == other.newest().files);
  }

  // For tests/support/disk_faults.cpp.
  ddplaunch::Variables with_fault(const std::string& fault) const {
    return {{"LD_PRELOAD", built("tests/libdisk_faults.so")},
            {"DISK_DIR", directory()},
            {"DISK_FAULT", fault}};
  }

 private:
  ScratchDir scratch_;
};

inline void expect_ending(const JobResult& result, int code,
                          const std::vector<std::string>& parts) {
  EXPECT_EQ(result.code, code) << result.output;
  for (const std::string& part : parts) EXPECT_THAT(result.output, testing::HasSubstr(part));
}
