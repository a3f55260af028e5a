#pragma once

#include <optional>

#include "tests/integration/on_every_rank/rank_test.h"
#include "tests/support/scratch_dir.h"

// Collective, at both ends. A folder that all ranks have.
class SharedDir {
 public:
  SharedDir() {
    const std::string own = ctx().is_main() ? scratch_.emplace().path() : "";
    const auto mains = ctx().all_gather(
        torch::tensor(std::vector<std::uint8_t>(own.begin(), own.end()), torch::kByte))[0];
    path_ = std::string(static_cast<const char*>(mains.const_data_ptr()), mains.nbytes());
  }
  SharedDir(const SharedDir&) = delete;
  SharedDir& operator=(const SharedDir&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the test has failed then.
  ~SharedDir() { ctx().barrier(); }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::optional<ScratchDir> scratch_;
  std::filesystem::path path_;
};
