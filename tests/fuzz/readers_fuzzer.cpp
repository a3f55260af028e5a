// libFuzzer's target, which scripts/fuzz builds and runs.

#include "tests/fuzz/readers.h"
#include "tests/fuzz/token_readers.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try_every_reader(bytes);
  try_token_readers(bytes);
  return 0;
}
