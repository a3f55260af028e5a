#include "worker/readers/arrow_files.h"

#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/util/io_util.h>
#include <ddplaunch/failure.h>
#include <fmt/ranges.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>
#include <parquet/metadata.h>
#include <parquet/schema.h>

#include <algorithm>
#include <functional>

#include "common/files.h"

namespace ddplaunch {
namespace {

// A rank has several files open, so each of them decodes only a little at a time.
constexpr std::int64_t kParquetBatchBytes = std::int64_t{256} << 10U;
constexpr std::int64_t kMaxParquetBatchRows = 1024;
constexpr std::int64_t kParquetReadBytes = std::int64_t{64} << 10U;

struct ArrowOffset {
  std::int64_t number = 0;
  const char* unit = "byte";
};

void require_ok(const arrow::Status& status, ArrowOffset offset) {
  if (status.ok()) return;
  if (const int number = arrow::internal::ErrnoFromStatus(status); number != 0) {
    throw FileError("read", "the file", number);
  }
  throw PermanentFailure(fmt::format("at {} {}, {}", offset.unit, offset.number, status.message()));
}

template <class Value>
Value value_of(arrow::Result<Value>&& result, ArrowOffset offset) {
  require_ok(result.status(), offset);
  return std::move(result).ValueUnsafe();
}

std::vector<int> find_fields(const arrow::Schema& schema, const std::vector<std::string>& columns) {
  const std::vector<std::string> names = schema.field_names();
  const auto is_part_of = [](std::string_view column, const std::string& field) {
    return column == field || column.starts_with(field + '.');
  };
  for (const std::string& column : columns) {
    if (std::ranges::any_of(names, std::bind_front(is_part_of, column))) continue;
    throw PermanentFailure(fmt::format("it has no column {:?}, only {}", column, names));
  }
  std::vector<int> fields;
  for (int field = 0; field < schema.num_fields(); ++field) {
    const auto is_in_field = [&](const auto& column) { return is_part_of(column, names[field]); };
    if (columns.empty() || std::ranges::any_of(columns, is_in_field)) fields.push_back(field);
  }
  return fields;
}

class ParquetFile final : public ArrowFile {
 public:
  ParquetFile(const std::filesystem::path& path, std::int64_t file_bytes,
              const std::vector<std::string>& columns)
      : offset_{file_bytes} {
    parquet::ReaderProperties properties;
    properties.enable_buffered_stream();  // Otherwise it reads a whole row group at once.
    properties.set_buffer_size(kParquetReadBytes);
    properties.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties decoding(/*use_threads=*/false);
    decoding.set_pre_buffer(false);
    parquet::arrow::FileReaderBuilder builder;
    require_ok(builder.OpenFile(path, /*memory_map=*/false, properties), offset_);
    reader_ = value_of(builder.properties(decoding)->Build(), offset_);
    metadata_ = reader_->parquet_reader()->metadata();

    std::shared_ptr<arrow::Schema> schema;
    require_ok(reader_->GetSchema(&schema), offset_);
    const std::vector<int> fields = find_fields(*schema, columns);
    for (int leaf = 0; leaf < metadata_->num_columns(); ++leaf) {
      const std::string& root = metadata_->schema()->GetColumnRoot(leaf)->name();
      const auto is_root = [&](int field) { return schema->field(field)->name() == root; };
      if (std::ranges::any_of(fields, is_root)) leaves_.push_back(leaf);
    }
  }

  std::int64_t seek(std::int64_t rows) override {
    std::int64_t passed = 0;
    for (; group_ < metadata_->num_row_groups(); ++group_) {
      const std::int64_t in_group = rows_in_group();
      if (in_group > rows - passed) break;
      passed += in_group;
    }
    return passed;
  }

  std::shared_ptr<arrow::RecordBatch> next() override {
    while (rows_left_ == 0) {
      if (group_ == metadata_->num_row_groups()) return nullptr;
      start_group();
    }
    auto batch = value_of(batches_->Next(), offset_);
    if (!batch || batch->num_rows() > rows_left_) {
      require_ok(arrow::Status::Invalid("a row group has other rows than it claims"), offset_);
    }
    rows_left_ -= batch->num_rows();
    return batch;
  }

 private:
  std::int64_t rows_in_group() const {
    const std::int64_t rows = metadata_->RowGroup(group_)->num_rows();
    if (rows < 0) require_ok(arrow::Status::Invalid("a row group claims ", rows, " rows"), offset_);
    return rows;
  }

  void start_group() {
    const auto group = metadata_->RowGroup(group_);
    rows_left_ = rows_in_group();
    if (!leaves_.empty()) {
      const auto chunk = group->ColumnChunk(leaves_.front());
      offset_.number = chunk->has_dictionary_page() ? chunk->dictionary_page_offset()
                                                    : chunk->data_page_offset();
    }
    const std::int64_t row_bytes = group->total_byte_size() / std::max<std::int64_t>(rows_left_, 1);
    reader_->set_batch_size(std::clamp<std::int64_t>(
        kParquetBatchBytes / std::max<std::int64_t>(row_bytes, 1), 1, kMaxParquetBatchRows));
    batches_ = value_of(reader_->GetRecordBatchReader({group_++}, leaves_), offset_);
  }

  ArrowOffset offset_;  // Of the row group, or at first of the footer's end.
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<int> leaves_;
  int group_ = 0;
  std::int64_t rows_left_ = 0;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
};

// Arrow's stream format, or its file format, which has a footer. The file is memory-mapped, so that
// passing over a batch reads only its header.
class IpcFile final : public ArrowFile {
 public:
  IpcFile(const std::filesystem::path& path, std::int64_t file_bytes, bool has_footer,
          const std::vector<std::string>& columns)
      : file_bytes_(file_bytes),
        offset_{has_footer ? file_bytes : 0},
        file_(value_of(arrow::io::MemoryMappedFile::Open(path, arrow::io::FileMode::READ), {})) {
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.use_threads = false;
    if (has_footer) {
      indexed_ = value_of(arrow::ipc::RecordBatchFileReader::Open(file_, options), offset_);
    } else {
      stream_ = value_of(arrow::ipc::RecordBatchStreamReader::Open(file_, options), offset_);
    }
    fields_ = find_fields(*(has_footer ? indexed_->schema() : stream_->schema()), columns);
    read_upcoming();
  }

  std::int64_t seek(std::int64_t rows) override {
    std::int64_t passed = 0;
    for (; upcoming_ && upcoming_->num_rows() <= rows - passed; read_upcoming()) {
      passed += upcoming_->num_rows();
    }
    return passed;
  }

  std::shared_ptr<arrow::RecordBatch> next() override {
    if (!upcoming_) return nullptr;
    auto batch = value_of(upcoming_->SelectColumns(fields_), offset_);
    require_ok(batch->ValidateFull(), offset_);  // Its offsets could point anywhere.
    read_upcoming();
    return batch;
  }

 private:
  void read_upcoming() {
    upcoming_ = indexed_ ? read_indexed() : read_from_stream();
    if (upcoming_) require_ok(upcoming_->Validate(), offset_);
  }

  std::shared_ptr<arrow::RecordBatch> read_indexed() {
    if (batches_read_ == indexed_->num_record_batches()) return nullptr;
    offset_ = {batches_read_, "record batch"};  // Arrow does not tell its byte.
    return value_of(indexed_->ReadRecordBatch(batches_read_++), offset_);
  }

  std::shared_ptr<arrow::RecordBatch> read_from_stream() {
    offset_.number = value_of(file_->Tell(), offset_);
    auto batch = value_of(stream_->Next(), offset_);
    // Arrow also accepts a file that stops between two batches, or that has zeros in its middle.
    if (!batch &&
        (offset_.number == file_bytes_ || value_of(file_->Tell(), offset_) != file_bytes_)) {
      require_ok(arrow::Status::Invalid("the batches stop, but this is not the file's end marker"),
                 offset_);
    }
    return batch;
  }

  std::int64_t file_bytes_;
  ArrowOffset offset_;  // Of the upcoming batch.
  std::shared_ptr<arrow::io::MemoryMappedFile> file_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  int batches_read_ = 0;
  std::shared_ptr<arrow::ipc::RecordBatchStreamReader> stream_;
  std::vector<int> fields_;
  std::shared_ptr<arrow::RecordBatch> upcoming_;
};

}  // namespace

std::unique_ptr<ArrowFile> ArrowFile::open(const std::filesystem::path& path,
                                           const std::vector<std::string>& columns) {
  const DiskFile file = DiskFile::open(path);
  const std::string start = file.read_at(0, std::min<std::uint64_t>(file.size(), 6));
  if (start.starts_with("PAR1")) return std::make_unique<ParquetFile>(path, file.size(), columns);
  if (start == "ARROW1" || start.starts_with("\xff\xff\xff\xff")) {
    return std::make_unique<IpcFile>(path, file.size(), /*has_footer=*/start == "ARROW1", columns);
  }
  throw PermanentFailure("at byte 0, it starts neither as a Parquet file nor as an Arrow file");
}

}  // namespace ddplaunch
