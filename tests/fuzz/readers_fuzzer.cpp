// libFuzzer's target, which scripts/fuzz builds and runs.

#include "tests/fuzz/readers.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try_every_reader({reinterpret_cast<const char*>(data), size});
  return 0;
}
