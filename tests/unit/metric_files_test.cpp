#include "worker/metrics/metric_files.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <boost/json/parse.hpp>
#include <csignal>
#include <sstream>

#include "tests/support/scratch_dir.h"

namespace ddplaunch {
namespace {

std::vector<std::int64_t> steps_in(const std::filesystem::path& file) {
  std::vector<std::int64_t> steps;
  std::istringstream lines(read_file(file));
  for (std::string line; std::getline(lines, line);) {
    steps.push_back(boost::json::parse(line).at("step").as_int64());
  }
  return steps;
}

TEST(MetricFiles, LinesStayWholeOnAFullDiskAndGoOnAfterwards) {
  const ScratchDir dir;
  const auto file = dir.path() / "metrics.jsonl";
  MetricFiles files(dir.path(), {}, "run");
  files.add(1, {{"loss", 1}});

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit room_for_half_a_line{file_size(file) + 20, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &room_for_half_a_line);
  files.add(2, {{"loss", 2}});
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_THAT(steps_in(file), testing::ElementsAre(1));

  files.add(3, {{"loss", 3}});
  EXPECT_THAT(steps_in(file), testing::ElementsAre(1, 2, 3));
}

}  // namespace
}  // namespace ddplaunch
