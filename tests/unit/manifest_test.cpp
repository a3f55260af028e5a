#include "proto/manifest.h"

#include <gmock/gmock.h>

#include <limits>

#include "proto/checkpoint_listing.h"
#include "tests/support/error_from.h"
#include "tests/support/scratch_dir.h"

namespace ddplaunch::proto {
namespace {

TEST(Manifest, ReadsBackAndIgnoresFieldsThatItDoesNotKnow) {
  const Manifest manifest{.step = 7,
                          .world_size = 2,
                          .time = 9,
                          .best = std::numeric_limits<double>::infinity(),
                          .files = {{"shared-00001.safetensors", 1ULL << 40U, "ab"}}};
  EXPECT_EQ(decode_manifest(R"({"later": [], )" + encode_manifest(manifest).substr(1)), manifest);
}

TEST(Manifest, ListsOnlyFilesOfItsOwn) {
  for (const char* name : {"../shared-1", "shared-/../../secret", "/etc/passwd", ""}) {
    EXPECT_THAT(error_from([&] { decode_manifest(encode_manifest({.files = {{name, 1, ""}}})); }),
                testing::HasSubstr("no file of a checkpoint"));
  }
}

TEST(Checksum, IsXxh3ForAnyChunkingOfTheBytes) {
  EXPECT_EQ(Checksum().text(), "2d06800538d394c2");  // As xxHash publishes it for no bytes.
  EXPECT_EQ(Checksum().add("ab").add("c").text(), Checksum().add("abc").text());
}

TEST(CheckpointListing, OrdersByNumberAndLeavesOtherNamesAlone) {
  const ScratchDir dir;
  for (const char* name : {"step-00000009", "step-100000000", "step-00000009.2", "step-00000009.10",
                           "best-4", "step-9", "step-00000011.keep", "step-00000012 copy",
                           "step--0000001", "best", "step-00000013.0"}) {
    dir.write(name, "");
  }
  const auto steps = list_checkpoints(dir.path(), Series::kSteps);
  std::vector<std::string> names;
  std::ranges::transform(steps, std::back_inserter(names), &CheckpointName::text);
  EXPECT_THAT(names, testing::ElementsAre("step-100000000", "step-00000009.10", "step-00000009.2",
                                          "step-00000009"));
  EXPECT_EQ(next_name(steps, Series::kSteps, 9).text(), "step-00000009.11");
  EXPECT_EQ(next_name(steps, Series::kSteps, 8).text(), "step-00000008");
  EXPECT_EQ(next_name(list_checkpoints(dir.path(), Series::kBest), Series::kBest, 1).text(),
            "best-5");
}

}  // namespace
}  // namespace ddplaunch::proto
