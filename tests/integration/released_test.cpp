// The trainer of a release still runs, and trains to the same bits as it did in that release.

#include <gtest/gtest.h>

#include <regex>
#include <sstream>

#include "tests/support/rig.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/source_file.h"

namespace {

// With these, LibTorch and MKL run the same instructions on every x86-64 processor.
const ddplaunch::Variables kSameArithmetic{
    {"ATEN_CPU_CAPABILITY", "default"}, {"MKL_CBWR", "COMPATIBLE"}, {"OMP_NUM_THREADS", "1"}};

void expect_bits(const JobResult& result, const std::string& recording) {
  EXPECT_EQ(result.code, 0) << result.output;
  std::string bits;
  std::istringstream lines(result.output);
  for (std::string line; std::getline(lines, line);) {
    if (std::regex_match(line, std::regex(R"(\S+ +\w+( +[0-9a-f]{8})+)"))) bits += line + '\n';
  }
  EXPECT_EQ(bits, read_file(source_file("tests/fixtures/bits-0.3/" + recording + ".txt")));
}

void expect_bits_on_cpus(const std::string& backend, const std::string& ranks) {
  const ScratchDir folder;
  expect_bits(
      launch({"--backend", backend, "--nproc", ranks, built("tests/trainer_0_3.so"), folder.path()},
             kSameArithmetic),
      backend + "-" + ranks);
}

TEST(Released, TheBitsOnOneRank) { expect_bits_on_cpus("shm", "1"); }
TEST(Released, TheBitsInSharedMemory) { expect_bits_on_cpus("shm", "3"); }
TEST(Released, TheBitsOverGloo) { expect_bits_on_cpus("gloo", "3"); }

TEST(Released, TheBitsOnSimulatedDevices) {
  const ScratchDir folder;
  expect_bits(Rig::simulated()
                  .with(kSameArithmetic)
                  .with({{"SIM_UNFUSED", "1"}})  // As the simulator was for the recording.
                  .launch({"--devices", "0-2", "--backend", "gloo", built("tests/trainer_0_3.so"),
                           folder.path()}),
              "simulated-3");
}

}  // namespace
