#include <ATen/ops/empty.h>
#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <ddplaunch/arrow.h>
#include <ddplaunch/failure.h>
#include <fmt/ranges.h>

#include <cstring>
#include <limits>
#include <map>
#include <ranges>

#include "worker/readers/arrow_files.h"

namespace ddplaunch {

// Of one record batch.
struct detail::ArrowColumns {
  std::map<std::string, std::shared_ptr<arrow::Array>, std::less<>> by_name;

  // NOLINTNEXTLINE(misc-no-recursion): Arrow limits the depth of a schema.
  void add(const std::string& name, const std::shared_ptr<arrow::Array>& array) {
    by_name[name] = array;
    if (array->type_id() != arrow::Type::STRUCT) return;
    const auto& fields = static_cast<const arrow::StructArray&>(*array);
    for (int field = 0; field < fields.num_fields(); ++field) {
      add(name + '.' + array->type()->field(field)->name(),
          fields.GetFlattenedField(field).ValueOr(fields.field(field)));
    }
  }

  const arrow::Array& at(std::string_view name) const {
    if (const auto found = by_name.find(name); found != by_name.end()) return *found->second;
    throw PermanentFailure(
        fmt::format("the row has no column {:?}, only {}", name, by_name | std::views::keys));
  }
};

namespace {

struct ArrowValues {
  const arrow::Array* array;
  std::int64_t first;
  std::int64_t count;
};

// Looks through extension types, and through the dictionary of a single value.
ArrowValues stored_values(ArrowValues values, std::string_view column) {
  if (values.array->type_id() == arrow::Type::EXTENSION) {
    values.array = static_cast<const arrow::ExtensionArray&>(*values.array).storage().get();
  }
  for (std::int64_t index = 0; values.array->null_count() > 0 && index < values.count; ++index) {
    if (values.array->IsValid(values.first + index)) continue;
    throw PermanentFailure(fmt::format("the row's {:?} is null, or has a null in it", column));
  }
  if (values.array->type_id() != arrow::Type::DICTIONARY || values.count != 1) return values;
  const auto& encoded = static_cast<const arrow::DictionaryArray&>(*values.array);
  return {encoded.dictionary().get(), encoded.GetValueIndex(values.first), 1};
}

// The elements of these lists, whose common length it adds to `shape`.
template <class ListArray>
ArrowValues elements_of(const ArrowValues& lists, std::string_view column,
                        std::vector<std::int64_t>& shape) {
  const auto& array = static_cast<const ListArray&>(*lists.array);
  const std::int64_t length = lists.count > 0 ? array.value_length(lists.first) : 0;
  for (std::int64_t list = 1; list < lists.count; ++list) {
    if (array.value_length(lists.first + list) == length) continue;
    throw PermanentFailure(
        fmt::format("the row's {:?} has lists of {} and of {} values, which make no tensor", column,
                    length, array.value_length(lists.first + list)));
  }
  shape.push_back(length);
  return {array.values().get(), lists.count > 0 ? array.value_offset(lists.first) : 0,
          lists.count * length};
}

at::ScalarType dtype_of_column(const arrow::DataType& type, std::string_view column) {
  using arrow::Type;
  static const std::map<Type::type, at::ScalarType> dtypes{
      {Type::BOOL, at::kBool},       {Type::UINT8, at::kByte},    {Type::UINT16, at::kUInt16},
      {Type::UINT32, at::kUInt32},   {Type::UINT64, at::kUInt64}, {Type::INT8, at::kChar},
      {Type::INT16, at::kShort},     {Type::INT32, at::kInt},     {Type::INT64, at::kLong},
      {Type::HALF_FLOAT, at::kHalf}, {Type::FLOAT, at::kFloat},   {Type::DOUBLE, at::kDouble}};
  if (const auto found = dtypes.find(type.id()); found != dtypes.end()) return found->second;
  throw PermanentFailure(
      fmt::format("the column {:?} holds {}, but tensor() takes numbers. bytes() takes strings",
                  column, type.ToString()));
}

at::Tensor copy_numbers(const ArrowValues& values, std::string_view column,
                        const std::vector<std::int64_t>& shape) {
  at::Tensor tensor = at::empty(shape, dtype_of_column(*values.array->type(), column));
  if (tensor.scalar_type() == at::kBool) {  // Arrow packs them into bits.
    const auto& flags = static_cast<const arrow::BooleanArray&>(*values.array);
    for (std::int64_t index = 0; index < values.count; ++index) {
      tensor.mutable_data_ptr<bool>()[index] = flags.Value(values.first + index);
    }
  } else if (values.count > 0) {
    const arrow::ArrayData& data = *values.array->data();
    std::memcpy(tensor.mutable_data_ptr(),
                data.buffers[1]->data() + (data.offset + values.first) * tensor.itemsize(),
                tensor.nbytes());
  }
  return tensor;
}

class ArrowReader final : public ShardReader<ArrowRow> {
 public:
  explicit ArrowReader(std::unique_ptr<ArrowFile> file) : file_(std::move(file)) {}

  std::optional<ArrowRow> next() override {
    if (!has_row()) return std::nullopt;
    return ArrowRow(columns_, row_++);
  }

  std::int64_t skip(std::int64_t count) override {
    std::int64_t skipped = file_->seek(count);
    while (skipped < count && has_row()) {
      const std::int64_t rows = std::min(count - skipped, rows_ - row_);
      row_ += rows;
      skipped += rows;
    }
    return skipped;
  }

 private:
  bool has_row() {
    while (row_ == rows_) {
      const std::shared_ptr<arrow::RecordBatch> batch = file_->next();
      if (!batch) return false;
      columns_ = std::make_shared<detail::ArrowColumns>();
      for (int column = 0; column < batch->num_columns(); ++column) {
        columns_->add(batch->column_name(column), batch->column(column));
      }
      row_ = 0;
      rows_ = batch->num_rows();
    }
    return true;
  }

  std::unique_ptr<ArrowFile> file_;
  std::shared_ptr<detail::ArrowColumns> columns_;
  std::int64_t row_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace

bool ArrowRow::is_null(std::string_view column) const { return columns_->at(column).IsNull(row_); }

at::Tensor ArrowRow::tensor(std::string_view column) const {
  std::vector<std::int64_t> shape;
  ArrowValues values{&columns_->at(column), row_, 1};
  while (true) {
    values = stored_values(values, column);
    switch (values.array->type_id()) {
      case arrow::Type::LIST:
        values = elements_of<arrow::ListArray>(values, column, shape);
        break;
      case arrow::Type::LARGE_LIST:
        values = elements_of<arrow::LargeListArray>(values, column, shape);
        break;
      case arrow::Type::FIXED_SIZE_LIST:
        values = elements_of<arrow::FixedSizeListArray>(values, column, shape);
        break;
      default:
        return copy_numbers(values, column, shape);
    }
  }
}

std::string_view ArrowRow::bytes(std::string_view column) const {
  const auto [array, row, count] = stored_values({&columns_->at(column), row_, 1}, column);
  switch (array->type_id()) {
    case arrow::Type::STRING:
    case arrow::Type::BINARY:
      return static_cast<const arrow::BinaryArray&>(*array).GetView(row);
    case arrow::Type::LARGE_STRING:
    case arrow::Type::LARGE_BINARY:
      return static_cast<const arrow::LargeBinaryArray&>(*array).GetView(row);
    case arrow::Type::STRING_VIEW:
    case arrow::Type::BINARY_VIEW:
      return static_cast<const arrow::BinaryViewArray&>(*array).GetView(row);
    case arrow::Type::FIXED_SIZE_BINARY:
      return static_cast<const arrow::FixedSizeBinaryArray&>(*array).GetView(row);
    default:
      throw PermanentFailure(
          fmt::format("the column {:?} holds {}, but bytes() takes strings. tensor() takes numbers",
                      column, array->type()->ToString()));
  }
}

ShardStream<ArrowRow> arrow_stream(const std::vector<std::filesystem::path>& shards,
                                   const std::vector<std::string>& columns) {
  return {shards,
          [columns](const std::filesystem::path& path) {
            return std::make_unique<ArrowReader>(ArrowFile::open(path, columns));
          },
          [columns](const std::filesystem::path& path) {
            return ArrowFile::open(path, columns)->seek(std::numeric_limits<std::int64_t>::max());
          }};
}

}  // namespace ddplaunch
