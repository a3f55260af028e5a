#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/formats/host_buffer.h"

namespace ddplaunch {

struct Partition;

// A tensor in a file, whose values are read only when they are asked for.
struct StoredTensor {
  at::ScalarType dtype;  // Undefined if LibTorch has none for its values.
  std::vector<std::int64_t> shape;
  // Takes a host tensor of that shape, with any dtype and strides.
  std::function<void(const at::Tensor& host)> fill;
  // Takes a flat tensor, for the values from `first` on. Unset if the file cannot read a range.
  std::function<void(std::int64_t first, const at::Tensor& flat)> fill_part{};

  // Throws Error if the values do not match the file's checksum. Unset if there is none.
  std::function<void()> verify{};
  bool is_in_list = false;  // Its key has the index of a list in it.
  // Set for a frozen parameter, of whose values a checkpoint has only this.
  std::optional<std::uint64_t> digest{};
  // Set if it is stored as partitions. A rank that wants one of them then reads no other.
  std::shared_ptr<const std::map<Partition, StoredTensor>> partitions{};

  // A tensor whose `fill` uses `fill_part`.
  static StoredTensor from_ranges(
      at::ScalarType dtype, std::vector<std::int64_t> shape,
      const std::function<void(std::int64_t first, const at::Tensor& flat)>& fill_part);

  at::Tensor read() const;
  // Some of its values, counted in row-major order. They fill any contiguous tensor of that size.
  StoredTensor part(std::int64_t first, std::int64_t count) const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Copies stored values into existing tensors. It allocates nothing on a device. On the host it
// allocates no more than the size of the largest tensor.
class InPlaceReader {
 public:
  void read(const StoredTensor& stored, const at::Tensor& target);

 private:
  HostBuffer mirror_;
};

// As in "Float [3, 4]".
std::string describe_shape(at::ScalarType dtype, at::IntArrayRef shape);

// Lists the first problems, one on each line, and says how many more there are.
std::string list_problems(const std::vector<std::string>& problems);

}  // namespace ddplaunch
