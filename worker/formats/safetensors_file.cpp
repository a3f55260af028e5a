#include "worker/formats/safetensors_file.h"

#include <ATen/ATen.h>

#include <cstring>
#include <utility>

#include "common/files.h"

namespace ddplaunch {
namespace {

constexpr std::uint64_t kConversionChunkBytes = std::uint64_t{8} << 20U;

bool is_plain_on_host(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// NOLINTNEXTLINE(misc-no-recursion): it halves the tensor until a chunk is small.
void fill_from(const ReadAt& read, std::uint64_t offset, const Dtype& dtype, const at::Tensor& host,
               HostBuffer& staging) {
  const auto bytes_for = [&](const at::Tensor& part) { return dtype.bytes * part.numel(); };
  const std::uint64_t bytes = bytes_for(host);
  if (host.scalar_type() == dtype.type && is_plain_on_host(host)) {
    read(offset, {static_cast<char*>(host.mutable_data_ptr()), bytes});
  } else if (bytes <= kConversionChunkBytes) {
    char* chunk = staging.at_least(bytes);
    read(offset, {chunk, bytes});
    host.copy_(at::from_blob(chunk, host.sizes(), dtype.type));
  } else {
    const auto halves = host.squeeze().chunk(2);
    fill_from(read, offset, dtype, halves[0], staging);
    fill_from(read, offset + bytes_for(halves[0]), dtype, halves[1], staging);
  }
}

// `open` gives the function that reads the file, once for each tensor.
StoredTensors open_header(const ReadAt& read, std::uint64_t size,
                          const std::function<ReadAt()>& open) {
  const auto text_at = [&](std::uint64_t offset, std::size_t bytes) {
    std::string text(bytes, '\0');
    read(offset, text);
    return text;
  };
  const std::size_t header_bytes =
      safetensors::header_bytes(text_at(0, std::min(safetensors::kLengthBytes, size)), size);
  const std::uint64_t data_start = safetensors::kLengthBytes + header_bytes;
  StoredTensors tensors;
  for (auto& field : safetensors::parse_header(text_at(safetensors::kLengthBytes, header_bytes),
                                               size - data_start)) {
    if (field.dtype == nullptr) {
      const auto refuse = [name = field.name](const at::Tensor& /*host*/) {
        throw Error("'{}' has values of under 8 bits, which cannot be read.", name);
      };
      tensors[field.name] = {at::ScalarType::Undefined, std::move(field.shape), refuse};
      continue;
    }
    const auto fill = [open, start = data_start + field.offset, dtype = field.dtype](
                          std::int64_t first, const at::Tensor& host) {
      HostBuffer staging;
      fill_from(open(), start + dtype->bytes * first, *dtype, host, staging);
    };
    tensors[field.name] = {field.dtype->type, std::move(field.shape), std::bind_front(fill, 0),
                           fill};
  }
  return tensors;
}

ReadAt reader_of(DiskFile file) {
  return [shared = std::make_shared<DiskFile>(std::move(file))](
             std::uint64_t offset, std::span<char> into) { shared->read_at(offset, into); };
}

}  // namespace

// The file does not stay open, as a checkpoint of many ranks has more than a process may hold open.
StoredTensors open_safetensors(const std::filesystem::path& path) {
  DiskFile file = DiskFile::open(path);
  const std::uint64_t size = file.size();
  return open_header(reader_of(std::move(file)), size,
                     [path] { return reader_of(DiskFile::open(path)); });
}

StoredTensors open_safetensors(const ReadAt& read, std::uint64_t size) {
  return open_header(read, size, [read] { return read; });
}

std::optional<std::string> why_unsavable(const at::Tensor& tensor) {
  if (!tensor.defined()) return "is undefined. Give it its shape first";
  if (tensor.layout() != at::kStrided || tensor.is_nested()) return "is not dense";
  if (tensor.is_meta()) return "is on the meta device, and has no values";
  if (find_dtype(&Dtype::type, tensor.scalar_type()) != nullptr) return std::nullopt;
  return fmt::format("is {}, which safetensors cannot hold", toString(tensor.scalar_type()));
}

SafetensorsPlan::SafetensorsPlan(std::map<std::string, at::Tensor> named)
    : tensors(std::move(named)) {
  for (const auto& [name, tensor] : tensors) {
    if (const auto reason = why_unsavable(tensor)) {
      throw Error("'{}' cannot be saved, as it {}.", name, *reason);
    }
    fields.push_back({name, find_dtype(&Dtype::type, tensor.scalar_type()), tensor.sizes().vec()});
  }
  head = safetensors::lay_out(fields);
  for (const auto& field : fields) data_bytes += field.bytes;
}

void SafetensorsPlan::copy_out(const safetensors::Field& field, char* place,
                               bool non_blocking) const {
  const at::Tensor values = tensors.at(field.name).detach();
  if (field.bytes == 0) return;
  if (is_plain_on_host(values)) {
    std::memcpy(place, values.const_data_ptr(), field.bytes);
    return;
  }
  // The host reorders the values, since a device would need a second tensor to do it.
  at::from_blob(place, values.sizes(), values.scalar_type())
      .copy_(values.is_contiguous() ? values : values.cpu(), non_blocking);
}

}  // namespace ddplaunch
