// --numa-binding, on this machine and on one that hwloc is told to imagine.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <regex>

#include "common/cores.h"
#include "tests/support/rig.h"
#include "tests/support/scratch_dir.h"

namespace {

// One socket with two NUMA nodes. Each has two caches of two cores, and GPUs 0 and 1 are on the
// second.
std::string machine_xml() {
  const auto sets = [](unsigned cpus, unsigned nodes) {
    return fmt::format(
        R"(cpuset="{0:#x}" complete_cpuset="{0:#x}" nodeset="{1:#x}" complete_nodeset="{1:#x}")",
        cpus, nodes);
  };
  std::string xml = fmt::format(
      R"(<topology version="2.0"><object type="Machine" os_index="0" {0} allowed_cpuset="0xff" )"
      R"(allowed_nodeset="0x3"><object type="Package" os_index="0" {0}>)",
      sets(0xff, 3));
  for (unsigned node = 0; node < 2; ++node) {
    const unsigned in_node = 1U << node;
    xml += fmt::format(R"(<object type="Group" {0}><object type="NUMANode" os_index="{1}" {0}/>)",
                       sets(0xfU << (4 * node), in_node), node);
    for (unsigned cpu = 4 * node; cpu < 4 * node + 4; ++cpu) {
      if (cpu % 2 == 0) {
        xml += fmt::format(R"(<object type="L3Cache" depth="3" {}>)", sets(3U << cpu, in_node));
      }
      xml += fmt::format(
          R"(<object type="Core" os_index="{1}" {0}><object type="PU" os_index="{1}" {0}/></object>)",
          sets(1U << cpu, in_node), cpu);
      if (cpu % 2 == 1) xml += "</object>";
    }
    for (const unsigned bus : {3 - 2 * node, 4 - 2 * node}) {
      xml += fmt::format(
          R"(<object type="PCIDev" pci_busid="0000:0{}:00.0" pci_type="0302 [10de:0000] [0000:0000] 00"/>)",
          bus);
    }
    xml += "</object>";
  }
  return R"(<?xml version="1.0" encoding="UTF-8"?>)"
         "\n"
         R"(<!DOCTYPE topology SYSTEM "hwloc2.dtd">)"
         "\n" +
         xml + "</object></object></topology>\n";
}

std::string bound_cpus(std::vector<std::string> flags) {
  const ScratchDir dir;
  flags.insert(flags.end(), {"--dry-run", "true"});
  const auto output = Rig::simulated()
                          .with({{"HWLOC_XMLFILE", dir.write("machine.xml", machine_xml())}})
                          .launch(flags)
                          .output;
  const std::regex cpus("cpus: (.*)");
  std::string found;
  for (std::sregex_iterator match(output.begin(), output.end(), cpus), end; match != end; ++match) {
    found += match->format("[$1]");
  }
  return found.empty() ? output : found;
}

TEST(Numa, RanksAreKeptNearTheirGpus) {
  EXPECT_EQ(bound_cpus({"--devices", "0,2", "--numa-binding", "node"}), "[4,5,6,7][0,1,2,3]");
  EXPECT_EQ(bound_cpus({"--devices", "0", "--numa-binding", "socket"}), "[0,1,2,3,4,5,6,7]");
  EXPECT_EQ(bound_cpus({"--devices", "0-2", "--numa_binding", "exclusive"}), "[4,5][6,7][0,1,2,3]");
  EXPECT_EQ(bound_cpus({"--devices", "0-2", "--numa-binding", "core-complex"}), "[4,5][6,7][0,1]");
}

TEST(Numa, CpuRanksAreSpreadOverTheNodes) {
  EXPECT_EQ(bound_cpus({"--device", "cpu", "--nproc", "4", "--numa-binding", "exclusive"}),
            "[0,1][2,3][4,5][6,7]");
  EXPECT_THAT(bound_cpus({"--device", "cpu", "--nproc", "9", "--numa-binding", "exclusive"}),
              testing::HasSubstr("which has 4 to give"));
}

TEST(Numa, RanksReallyGetTheirCores) {
  const auto [code, output, summary] = launch({"--nproc", "auto", "--numa-binding", "exclusive",
                                               "grep", "Cpus_allowed_list", "/proc/self/status"});
  EXPECT_EQ(code, 0) << output;
  std::istringstream lines(output);
  int ranks = 0;
  for (std::string line; std::getline(lines, line); ++ranks) {
    EXPECT_THAT(line, testing::StartsWith("Cpus_allowed_list:"));
    EXPECT_EQ(count_of(output, line + '\n'), 1) << output;
  }
  EXPECT_EQ(ranks, ddplaunch::usable_cores());
}

}  // namespace
