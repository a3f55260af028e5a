#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/export.h>

#include <vector>

namespace ddplaunch {

class RandomStreams;

// While it lives, the ranks of a tensor group draw different random numbers. Afterwards they draw
// equal ones again, however many each has drawn. Made by Context::fork_rng.
class DDPLAUNCH_API ForkedRng {
 public:
  ForkedRng(const ForkedRng&) = delete;
  ForkedRng& operator=(const ForkedRng&) = delete;
  ~ForkedRng();

 private:
  friend class Context;
  explicit ForkedRng(RandomStreams& random);

  RandomStreams* random_;
  std::vector<at::Tensor> states_;
};

}  // namespace ddplaunch
