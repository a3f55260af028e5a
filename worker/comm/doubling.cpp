#include "worker/comm/doubling.h"

#include <ATen/ATen.h>

#include <bit>

namespace ddplaunch {

void all_reduce_by_doubling(c10d::ProcessGroup& group, const at::Tensor& values, Op op) {
  constexpr int kTag = 0;
  std::vector<at::Tensor> own{values};
  std::vector<at::Tensor> theirs{at::empty_like(values)};
  const auto combine = [&] {
    if (op == Op::kSum) values.add_(theirs[0]);
    if (op == Op::kMin) values.clamp_max_(theirs[0]);
    if (op == Op::kMax) values.clamp_min_(theirs[0]);
  };

  // The ranks past a power of two each leave their part to a lower one.
  const int rank = group.getRank();
  const auto paired = static_cast<int>(std::bit_floor(static_cast<unsigned>(group.getSize())));
  if (rank >= paired) {
    group.send(own, rank - paired, kTag)->wait();
    group.recv(own, rank - paired, kTag)->wait();
    return;
  }
  const bool has_guest = rank + paired < group.getSize();
  if (has_guest) {
    group.recv(theirs, rank + paired, kTag)->wait();
    combine();
  }
  for (int distance = 1; distance < paired; distance *= 2) {
    const int partner = rank / distance % 2 == 0 ? rank + distance : rank - distance;
    const auto received = group.recv(theirs, partner, kTag);
    group.send(own, partner, kTag)->wait();
    received->wait();
    combine();
  }
  if (has_guest) group.send(own, rank + paired, kTag)->wait();
}

}  // namespace ddplaunch
