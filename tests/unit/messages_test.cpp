#include "proto/messages.h"

#include <gtest/gtest.h>

#include <random>

#include "proto/json.h"
#include "tests/support/scratch_dir.h"

namespace ddplaunch::proto {
namespace {

TEST(FailureMessage, CarriesAnyBytesOnOneLine) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    Failure failure{.message = std::string(random() % 40, ' '), .caused_by_peer = trial % 2 == 0};
    for (char& byte : failure.message) byte = static_cast<char>(random());
    const std::string line = encode(failure);
    ASSERT_EQ(line.find('\n'), line.size() - 1);
    ASSERT_EQ(decode(line), Message(failure));
  }
}

TEST(Messages, OfEveryTypeComeThrough) {
  DeviceInfo device_info;
  device_info.model = "a \"model\"";
  for (const Message& message :
       std::vector<Message>{CheckPassed{"start", 0.1}, device_info, AllReduceTime{1024, 3e-7},
                            PeakMemory{1LL << 40, 7}}) {
    EXPECT_EQ(decode(encode(message)), message);
  }
}

TEST(FailureMessage, IsCutToFitAPipe) {
  const std::string line = encode(
      Failure{.message = std::string(1'000'000, '\x01'), .stack = std::string(1'000'000, '\x01')});
  EXPECT_LE(line.size(), kMaxLineBytes);
  EXPECT_TRUE(decode(line).has_value());
}

TEST(FailureMessage, IgnoresWhatItDoesNotKnow) {
  for (const char* line :
       {"", "garbage", "[]", R"({"version":1,"type":"failure"})",
        R"({"version":1,"type":"failure","message":7,"caused_by_peer":false})",
        R"({"version":2,"type":"failure","message":"x","caused_by_peer":false})"}) {
    EXPECT_EQ(decode(line), std::nullopt) << line;
  }
}

TEST(Json, EachByteThatIsNotUtf8IsReplacedAndNoOtherIsLost) {
  EXPECT_EQ(valid_json("caf\xE9.txt \u00E9\U0001F600 \xF0\x9F"),
            "\"caf\uFFFD.txt \u00E9\U0001F600 \uFFFD\uFFFD\"");
}

TEST(Json, AnErrorFileIsValidAfterACutInACharacter) {
  const ScratchDir dir;
  write_error_file(dir.path() / "error.json", {.message = "cut \xC3"});
  EXPECT_EQ(json::parse(read_file(dir.path() / "error.json")).at("message").at("message"),
            "cut \uFFFD");
}

}  // namespace
}  // namespace ddplaunch::proto
