#pragma once

// No LibTorch build ships Gloo's headers, but ProcessGroupGloo.hpp includes five of them. These are
// the names that it uses. We only pass pointers to them, and Gloo's own code does the rest.

#include <chrono>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): Gloo chose the names.
namespace gloo {

namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace rendezvous {
class Store {
 public:
  using Keys = std::vector<std::string>;

  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const Keys& keys) = 0;
  virtual void wait(const Keys& keys, const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo
// NOLINTEND(readability-identifier-naming)
