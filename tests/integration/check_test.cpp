// ddplaunch check, on sound machines and on ones with a fault.

#include <gmock/gmock.h>

#include <boost/json/parse.hpp>
#include <boost/property_tree/ptree.hpp>
#include <boost/property_tree/xml_parser.hpp>

#include "tests/support/rig.h"
#include "tests/support/scratch_dir.h"

namespace {

using testing::HasSubstr;

JobResult check_cpus(std::vector<std::string> flags) {
  flags.insert(flags.begin(), {built("bin/ddplaunch"), "check", "--device", "cpu"});
  return Job(flags).finish();
}

boost::json::value json_in(const JobResult& result) {
  const auto start = result.output.find('{');
  return boost::json::parse(result.output.substr(start, result.output.find('\n', start) - start));
}

boost::property_tree::ptree junit_suite(const std::string& file) {
  boost::property_tree::ptree xml;
  boost::property_tree::read_xml(file, xml);
  return xml.get_child("testsuites.testsuite");
}

TEST(Check, PassesOnCpusWithNoFlagsAndNoTrainer) {
  const auto result = check_cpus({});
  EXPECT_EQ(result.code, 0);
  EXPECT_EQ(count_of(result.output, "passed "), 11) << result.output;
  for (const char* part :
       {"LibTorch 2.", "2 ranks over shm", "rank 1 ", "all-reduce of 25.0 MiB"}) {
    EXPECT_THAT(result.output, HasSubstr(part));
  }
}

TEST(Check, WritesJsonAndJunit) {
  const ScratchDir dir;
  const std::string file = dir.path() / "new folder/check.xml";
  for (const auto& [ranks, backend] : {std::pair(1, "shm"), std::pair(3, "gloo")}) {
    const auto result = check_cpus(
        {"--nproc", std::to_string(ranks), "--backend", backend, "--json", "--junit", file});
    const auto report = boost::json::parse(result.output);
    EXPECT_EQ(report.at("passed"), true) << result.output;
    EXPECT_EQ(std::ssize(report.at("ranks").as_array()), ranks);
    EXPECT_EQ(report.at_pointer("/ranks/0/backend"), backend);
    EXPECT_GT(report.at_pointer("/all_reduce/1/bytes_per_second").as_double(), 0);
    EXPECT_EQ(junit_suite(file).count("testcase"), 11U);
    EXPECT_EQ(junit_suite(file).get<int>("<xmlattr>.failures"), 0);
  }
}

TEST(Check, TheCiTemplatesCommandWritesTheFileThatItCollects) {
  const ScratchDir dir;
  const auto job = read_file(DDPLAUNCH_SOURCE_DIR "/scripts/templates/smoke-test.gitlab-ci.yml");
  const auto rest_of_line = [&](const std::string& start) {
    const auto first = job.find(start) + start.size();
    return job.substr(first, job.find('\n', first) - first);
  };
  const auto result = Job({"env", "-C", dir.path(), "/bin/sh", "-c", rest_of_line("    - ")},
                          {{"DEVICE", "cpu"}, {"PATH", built("bin")}})
                          .finish();
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_EQ(junit_suite(dir.path() / rest_of_line("junit: ")).count("testcase"), 11U);
}

TEST(Check, ReportsARefusalToo) {
  const ScratchDir dir;
  const std::string file = dir.path() / "check.xml";
  const auto result =
      Job({built("bin/ddplaunch"), "check", "--device", "cuda", "--json", "--junit", file},
          {{"CUDA_VISIBLE_DEVICES", ""}})
          .finish();
  expect_refusal(result, 2, {"check 'start' failed: GPUs were asked for"});
  EXPECT_EQ(json_in(result).at("passed"), false);
  EXPECT_THAT(junit_suite(file).get<std::string>("testcase.failure"), HasSubstr("GPUs were asked"));
  expect_refusal(check_cpus({"--junit", dir.path()}), 2, {"cannot write", "--junit"});
  expect_refusal(check_cpus({"train.so"}), 2, {"train.so", "ddplaunch check --help"});
}

TEST(SimulatedCheck, PassesOnEveryDevice) {
  const auto result = Rig::simulated().launch({"check", "--json"});
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_EQ(json_in(result).at_pointer("/ranks/3/device"), "sim:3");
  EXPECT_GE(json_in(result).at_pointer("/ranks/3/peak_device_bytes").as_int64(), 25 << 20);
}

void expect_finding(const std::string& fault, int code, const char* check, const char* words) {
  const auto result =
      Rig::simulated()
          .with({{"SIM_FAULT", "1 " + fault}, {"SIM_UNFUSED", "1"}})
          .launch({"check", "--nproc", "3", "--json", "--time-limit", code == 124 ? "15s" : "2m"});
  expect_refusal(result, code, {std::string("check '") + check + "'", "rank 1 ", words});
  EXPECT_EQ(json_in(result).at_pointer("/failure/rank"), 1) << fault;
  EXPECT_EQ(json_in(result).at_pointer("/failure/check"), check) << fault;
}

TEST(SimulatedCheck, NamesTheRankAndTheCheckThatFailed) {
  expect_finding("c10d::allreduce_ corrupt", 1, "all_reduce", "1 wrong values: number 0");
  expect_finding("c10d::broadcast_ corrupt", 1, "broadcast", "wrong values");
  expect_finding("c10d::_allgather_base_ corrupt", 1, "all_gather", "rank 0's part");
  expect_finding("aten::addcdiv corrupt", 1, "training", "differ from rank 0's");
  expect_finding("aten::tanh stray", 1, "placement", "context on sim:0");
}

TEST(SimulatedCheck, NamesARankThatHangs) {
  expect_finding("aten::tanh hang", 124, "training", "is stuck after");
}

TEST(SimulatedCheck, NamesARankThatIsStoppedInsideACollective) {
  expect_finding("c10d::broadcast_ stop", 124, "broadcast", "is stopped in broadcast");
}

TEST(SimulatedCheck, GivesUpOnAStuckDriver) {
  const auto result =
      Rig::simulated().with({{"FAKE_NVML_HANGS", "1"}}).launch({"check", "--time-limit", "200ms"});
  expect_refusal(result, 124, {"check 'start'", "NVIDIA driver has not listed"});
}

}  // namespace
