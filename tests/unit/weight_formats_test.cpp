#include <fmt/format.h>
#include <gmock/gmock.h>

#include <random>

#include "tests/fuzz/readers.h"
#include "tests/support/error_from.h"
#include "worker/weights/key_match.h"

namespace ddplaunch {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

std::string random_safetensors(std::mt19937& random, std::vector<safetensors::Field>& fields) {
  for (auto count = 1 + random() % 5; count > 0; --count) {
    std::vector<std::int64_t> shape(random() % 4);
    for (auto& size : shape) size = static_cast<std::int64_t>(random() % 4);
    fields.push_back(
        {fmt::format("\"\u00e9\n{}", count), &kDtypes.at(random() % kDtypes.size()), shape});
  }
  std::string file = safetensors::lay_out(fields);
  for (const auto& field : fields) file.append(field.bytes, 'x');
  return file;
}

std::string pickled_text(const std::string& text) {
  return 'U' + (static_cast<char>(text.size()) + text);
}

// `geometry` is the opcodes for its offset, shape and strides.
std::string pickled_tensor(const std::string& geometry = "K\1K\2K\3\x86K\1K\2\x86") {
  return "ctorch._utils\n_rebuild_tensor_v2\n((" + pickled_text("storage") +
         "ctorch\nHalfStorage\n" + pickled_text("0") + pickled_text("cuda:1") + "K\7tQ" + geometry +
         "\x89NtR";
}

std::string pickled_dict(const std::string& value) {
  return "\x80\2ccollections\nOrderedDict\n)Rq\1(" + pickled_text("a") + "}K\5" + value + "su.";
}

TEST(Safetensors, WhatIsLaidOutIsAlignedAndReadsBack) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<safetensors::Field> fields;
    const std::string file = random_safetensors(random, fields);
    const std::size_t header = safetensors::header_bytes(file, file.size());
    EXPECT_THAT(safetensors::parse_header(file.substr(8, header), file.size() - 8 - header),
                testing::UnorderedElementsAreArray(fields));
    for (const auto& field : fields) EXPECT_EQ((header + field.offset) % field.dtype->bytes, 0);
    EXPECT_EQ(try_every_reader(file.substr(0, random() % file.size())), 0);
  }
}

TEST(Safetensors, AHeaderThatLiesIsRefusedWithTheLie) {
  const auto refusal = [](const char* dtype, const char* shape, const char* offsets) {
    const std::string header = fmt::format(
        R"({{"a": {{"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}},
             "b": {{"dtype": "{}", "shape": {}, "data_offsets": {}}}}})",
        dtype, shape, offsets);
    return error_from([&] { safetensors::parse_header(header, 8); });
  };
  EXPECT_EQ(refusal("F32", "[]", "[4, 8]"), "(nothing was thrown)");
  EXPECT_THAT(refusal("F32", "[]", "[2, 6]"), HasSubstr("'b' starts at byte 2, and overlaps"));
  EXPECT_THAT(refusal("F16", "[]", "[6, 8]"), HasSubstr("apart from"));
  EXPECT_THAT(refusal("F16", "[]", "[4, 6]"), HasSubstr("too long"));
  EXPECT_THAT(refusal("F64", "[]", "[4, 12]"), HasSubstr("cut short"));
  EXPECT_THAT(refusal("F32", "[2]", "[4, 8]"), HasSubstr("takes 8 bytes"));
  EXPECT_THAT(refusal("F32", "[4611686018427387905]", "[4, 8]"), HasSubstr("no tensor can have"));
  EXPECT_THAT(refusal("F32", "[-1, -1]", "[4, 8]"), HasSubstr("no tensor can have"));
  EXPECT_THAT(refusal("F32", "[]", "[-4, 0]"), HasSubstr("malformed"));
  EXPECT_THAT(refusal("F3", "[8]", "[4, 8]"), HasSubstr("unknown dtype F3"));
  EXPECT_EQ(refusal("F4", "[8]", "[4, 8]"), "(nothing was thrown)");
  EXPECT_THAT(refusal("F4", "[9]", "[4, 8]"), HasSubstr("no tensor can have"));
  EXPECT_THAT(refusal("F6_E2M3", "[3, 4]", "[4, 8]"), HasSubstr("takes 9 bytes"));
}

TEST(Pickle, GivesATensorsPlaceAndExtent) {
  const std::string bytes = pickled_dict(pickled_tensor());
  const auto tensors = find_tensors(pickle::parse(bytes));
  const PickledTensor& tensor = tensors.at("a.5");
  EXPECT_EQ(
      std::tie(tensor.storage, tensor.dtype->in_safetensors, tensor.offset, tensor.reach_bytes),
      std::tuple("0", "F16", 1, 14));
  EXPECT_THAT(tensor.shape, ElementsAre(2, 3));
}

TEST(Pickle, WhatWouldReadOutOfBoundsOrNeverEndIsRefused) {
  const auto refusal = [](const std::string& bytes) {
    return error_from([&] { find_tensors(pickle::parse(bytes)); });
  };
  const std::string minus_one = "J\xff\xff\xff\xff";
  const std::string huge = "\x8a\x08" + std::string(7, '\xff') + '\x7f';
  for (const std::string& geometry : {minus_one + "))", "K\1K\2\x85" + minus_one + "\x85",
                                      "K\1K\3\x85" + huge + "\x85", "K\1K\2\x85)"s}) {
    EXPECT_THAT(refusal(pickled_dict(pickled_tensor(geometry))), HasSubstr("no tensor can have"));
  }
  std::string doubling = "}q\1";  // Each dict holds the one before it twice.
  std::string deep = "}";
  for (int level = 0; level < 60; ++level) doubling += "}(K\1h\1K\2h\1uq\1";
  for (int level = 0; level < 200; ++level) deep = fmt::format("}}K\1{}s", deep);
  EXPECT_THAT(refusal(doubling + '.'), HasSubstr("too many keys"));
  EXPECT_THAT(refusal(deep + '.'), HasSubstr("nests over"));
  EXPECT_THAT(refusal("X\xff\xff\xff\x7f"), HasSubstr("cut short"));
  EXPECT_EQ(refusal(pickled_dict("h\1")), "(nothing was thrown)");  // It holds itself.
}

TEST(WeightReaders, AnyDamageIsRefusedOrHarmless) {
  std::mt19937 random(2);
  int accepted = 0;
  for (int trial = 0; trial < 9000; ++trial) {
    std::vector<safetensors::Field> fields;
    std::string bytes =
        std::array{random_safetensors(random, fields), pickled_dict(pickled_tensor()),
                   R"({"weight_map": {"a": "b/.c/./d", "e": "f."}})"s}
            .at(trial % 3);
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const char byte =
          random() % 2 == 0 ? static_cast<char>(random()) : bytes[random() % bytes.size()];
      bytes.replace(random() % bytes.size(), random() % 2, random() % 2, byte);
    }
    accepted += try_every_reader(bytes) > 0 ? 1 : 0;
  }
  EXPECT_THAT(accepted, testing::AllOf(testing::Gt(1000), testing::Lt(8000)));
}

TEST(KeyMatch, SeesThroughPythonsWrappersOnly) {
  EXPECT_THAT(match_keys({"a.w", "b", "module.c", "d", "e", "f"},
                         {"module.a._orig_mod.w", "_orig_mod.module.b", "c", "x.module.d",
                          "module.e", "_orig_mod.e", "f", "module.f"},
                         ""),
              ElementsAre(Pair("a.w", "module.a._orig_mod.w"), Pair("b", "_orig_mod.module.b"),
                          Pair("f", "f"), Pair("module.c", "c")));
  EXPECT_THAT(match_keys({"w"}, {"ema.w", "net.module.w"}, "net."),
              ElementsAre(Pair("w", "net.module.w")));
  EXPECT_THAT(likely_prefixes({"w", "b"}, {"ema/w", "ema/b", "net.w", "net.b", "x.w"}),
              ElementsAre("ema/", "net."));
}

}  // namespace
}  // namespace ddplaunch
