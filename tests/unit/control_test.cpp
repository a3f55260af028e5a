#include "proto/control.h"

#include <gtest/gtest.h>

#include <random>

#include "proto/messages.h"
#include "tests/support/scratch_dir.h"

namespace ddplaunch::proto {
namespace {

TEST(Control, EveryRequestComesThrough) {
  for (int number = 0; number <= static_cast<int>(Request::kWait); ++number) {
    EXPECT_EQ(decode_request(encode_request(static_cast<Request>(number))),
              static_cast<Request>(number));
  }
}

TEST(Control, RefusesWhatIsNotExactlyARequest) {
  const std::string padded = R"({"version":1,"type":"stop"})" + std::string(kMaxRequestBytes, ' ');
  for (const std::string& line :
       {std::string(), padded, std::string(900, '['), std::string(R"({"type":"stop"})"),
        std::string(R"({"version":2,"type":"stop"})"), std::string(R"({"version":1,"type":7})")}) {
    EXPECT_EQ(decode_request(line), std::nullopt) << line;
  }
}

std::string damaged(std::string text, std::mt19937& random) {
  for (auto changes = 1 + random() % 3; changes > 0 && !text.empty(); --changes) {
    const std::size_t at = random() % text.size();
    const auto byte =
        static_cast<char>(random() % 2 == 0 ? random() : "{}[]\":,-e0\\"[random() % 11]);
    const auto how = random() % 4;
    if (how == 0) text[at] = byte;
    if (how == 1) text.insert(at, random() % 40, byte);
    if (how == 2) text.erase(at, 1 + random() % 5);
    if (how == 3) text.resize(at);
  }
  return text;
}

// What a detached job leaves in status.json. Every later release must go on reading it.
constexpr const char* kStoredStatus =
    R"({"id":"0badcafe","state":"ended","command":["train.so","a b"],"directory":"/d",)"
    R"("started":1798000000,"detached":true,"attempt":1,"ranks":[{"rank":0,"pid":41,"device":"cpu",)"
    R"("state":"exited","step":9,"collective":null}],"log_dir":null,"exit_code":7,)"
    R"("summary":"root cause: rank 0","version":1})";

TEST(Control, ReadsAStoredStatusOfVersionOne) {
  const JobStatus expected{
      .id = "0badcafe",
      .state = "ended",
      .command = {"train.so", "a b"},
      .directory = "/d",
      .started = 1798000000,
      .detached = true,
      .attempt = 1,
      .ranks = {{.rank = 0, .pid = 41, .device = "cpu", .state = "exited", .step = 9}},
      .exit_code = 7,
      .summary = "root cause: rank 0"};
  EXPECT_EQ(decode_status(kStoredStatus), expected);
  EXPECT_EQ(decode_status(encode_status(expected)), expected);
}

TEST(Control, DamageNeverThrowsOrTurnsOneRequestIntoAnother) {
  std::mt19937 random(4);
  int refused = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const auto request = decode_request(damaged(encode_request(Request::kStatus), random));
    ASSERT_EQ(request.value_or(Request::kStatus), Request::kStatus);
    refused += request ? 0 : 1;
    if (const auto status = decode_status(damaged(kStoredStatus, random))) {
      const auto valid = decode_status(encode_status(*status));  // Its text is UTF-8.
      ASSERT_TRUE(valid);
      ASSERT_EQ(decode_status(encode_status(valid.value_or(*status))), valid);
    }
  }
  EXPECT_GT(refused, 4000);
}

TEST(ErrorFile, IsReadInBothOfTorchrunsForms) {
  const ScratchDir dir;
  write_error_file(dir.path() / "error.json", {.message = "\"bad\"", .stack = "f\n"});
  EXPECT_EQ(read_error_file(dir.path() / "error.json"),
            (Failure{.message = "\"bad\"", .stack = "f\n\"bad\""}));
  EXPECT_EQ(read_error_file(dir.write("plain.json", R"({"message": "oh"})")),
            Failure{.message = "oh"});
  EXPECT_EQ(read_error_file(dir.write("cut.json", R"({"message": {"mess)")), std::nullopt);
  EXPECT_EQ(read_error_file(dir.path()), std::nullopt);
}

}  // namespace
}  // namespace ddplaunch::proto
