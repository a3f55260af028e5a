#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace ddplaunch::proto {

// The 64-bit XXH3 hash of bytes that arrive in chunks.
class Checksum {
 public:
  Checksum();

  Checksum& add(std::string_view bytes);
  // 16 hexadecimal digits, as `xxhsum -H3` prints them.
  std::string text() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace ddplaunch::proto
