#pragma once

#include <arrow/record_batch.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace ddplaunch {

// The record batches of a Parquet or an Arrow file, in order. Damage is a PermanentFailure that
// names the offset.
class ArrowFile {
 public:
  // Finds the format from the file's first bytes. With no `columns`, it reads all.
  static std::unique_ptr<ArrowFile> open(const std::filesystem::path& path,
                                         const std::vector<std::string>& columns);

  virtual ~ArrowFile() = default;

  // Call it first, if at all. It passes over up to `rows` rows that need no decoding for that, and
  // returns how many they were.
  virtual std::int64_t seek(std::int64_t rows) = 0;
  // Null at the end.
  virtual std::shared_ptr<arrow::RecordBatch> next() = 0;
};

}  // namespace ddplaunch
