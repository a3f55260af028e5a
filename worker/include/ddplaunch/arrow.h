#pragma once

#include <ATen/core/Tensor.h>
#include <ddplaunch/detail/export.h>
#include <ddplaunch/stream.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The optional component that the CMake target ddplaunch::arrow links.
namespace ddplaunch {
namespace detail {
struct ArrowColumns;
}  // namespace detail

// A row of a Parquet or Arrow file. A field of a struct is a column too, as in "image.bytes". Each
// function throws if the column is missing, and the last two also for null or another type.
class DDPLAUNCH_API ArrowRow {
 public:
  ArrowRow(std::shared_ptr<const detail::ArrowColumns> columns, std::int64_t row)
      : columns_(std::move(columns)), row_(row) {}

  bool is_null(std::string_view column) const;
  // A copy of a number, or of a list of any depth, in the column's dtype.
  at::Tensor tensor(std::string_view column) const;
  // A string or a binary value. It is valid while this row or a copy of it lives.
  std::string_view bytes(std::string_view column) const;

 private:
  std::shared_ptr<const detail::ArrowColumns> columns_;
  std::int64_t row_;
};

// Parquet files, and Arrow files in both of its formats. Their lengths are known. If `columns`
// names any columns, only those are read.
DDPLAUNCH_API ShardStream<ArrowRow> arrow_stream(const std::vector<std::filesystem::path>& shards,
                                                 const std::vector<std::string>& columns = {});

}  // namespace ddplaunch
