#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>
#include <random>

#include "tests/fuzz/token_readers.h"
#include "tests/support/error_from.h"

namespace ddplaunch {
namespace {

using namespace std::string_literals;

std::string npy_file(std::string_view dtype, std::string_view shape, const std::string& values) {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': {}, }} \n", dtype, shape);
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + values;
}

std::string llmc_file(std::array<std::int32_t, 256> header, const std::string& values) {
  return std::string(reinterpret_cast<const char*>(header.data()), sizeof header) + values;
}

TEST(TokenFile, EveryFormatGivesItsTokens) {
  const std::string values = "\1\0\2\xff"s;
  using Tokens = std::vector<std::int64_t>;
  EXPECT_EQ(try_token_readers(values), (Tokens{1, 0xff02}));
  EXPECT_EQ(try_token_readers(npy_file("<u2", "(2,)", values)), (Tokens{1, 0xff02}));
  EXPECT_EQ(try_token_readers(npy_file("<i2", "(1, 2L)", values)), (Tokens{1, -254}));
  EXPECT_EQ(try_token_readers(npy_file(">u2", "(2,)", values)), (Tokens{256, 0x2ff}));
  EXPECT_EQ(try_token_readers(npy_file("<u4", "(1,)", values)), (Tokens{0xff020001}));
  EXPECT_EQ(try_token_readers(llmc_file({20240520, 1, 2}, values)), (Tokens{1, 0xff02}));
  EXPECT_EQ(try_token_readers(llmc_file({20240801, 7, 1}, values)), (Tokens{0xff020001}));
}

TEST(TokenFile, ARefusalNamesTheCauseAndTheOffset) {
  const auto expect_refusal = [](const std::string& file, const char* words) {
    EXPECT_THAT(error_from([&] {
                  find_tokens(file, file.size(), {find_dtype(&Dtype::in_python, "uint16"), true});
                }),
                testing::HasSubstr(words));
  };
  expect_refusal("", "is empty");
  expect_refusal("abc", "ends at byte 3, in the middle of a uint16 token");
  expect_refusal(npy_file("<u2", "(3,)", "abcd"), "ends at byte 73, but its header says");
  expect_refusal(npy_file("<u2", "(1,)", "abcd"), "values end at byte 71");
  expect_refusal(npy_file("<u2", "(4611686018427387905, 4)", ""), "impossible shape");
  expect_refusal(npy_file("<u2", "(-1,)", ""), "impossible shape");
  expect_refusal(npy_file("<u2", "[2]", "abcd"), "should have '(' at byte 60");
  expect_refusal(npy_file("<f2", "(2,)", "abcd"), "holds float16 values");
  expect_refusal(npy_file("|O", "(2,)", "abcd"), "not a plain number");
  expect_refusal(npy_file("|u1", "(2, 2)", "abcd"), "shape [2, 2]");
  expect_refusal("\x93NUMPY\2\0\xff\xff\xff\xff{"s, "claims a header of 4294967307 bytes");
  expect_refusal(llmc_file({20240520, 1, -1}, "ab"), "4294967295 tokens end at byte");
  expect_refusal(llmc_file({20240520, 2, 1}, "ab"), "version 2 at byte 4");
  std::string wide;
  for (char low = 0; low < 100; ++low) wide += low + "\1\1\0"s;
  expect_refusal(wide, "seem to have more than 16 bits");
}

TEST(TokenFile, NoDamageMakesAReaderLeaveTheFile) {
  std::mt19937 random(4);
  int accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string file = trial % 4 == 0 ? llmc_file({20240801, 7, 2}, "abcdefgh")
                                      : npy_file(">i4", "(2, 1)", "abcdefgh");
    const std::size_t reach = trial % 4 == 0 ? 16 : file.size();
    file.replace(random() % reach, random() % 2, random() % 2,
                 random() % 2 == 0 ? static_cast<char>(random()) : file[random() % reach]);
    accepted += try_token_readers(file).empty() ? 0 : 1;
  }
  EXPECT_THAT(accepted, testing::AllOf(testing::Gt(1000), testing::Lt(4000)));
}

}  // namespace
}  // namespace ddplaunch
