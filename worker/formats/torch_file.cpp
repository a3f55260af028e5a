#include "worker/formats/torch_file.h"

#include <ATen/ATen.h>
#include <caffe2/serialize/inline_container.h>

#include <boost/crc.hpp>
#include <memory>
#include <set>
#include <span>

#include "common/files.h"
#include "worker/formats/pickled_tensors.h"
#include "worker/formats/zip_directory.h"

namespace ddplaunch {
namespace {

constexpr std::string_view kZipStart = "PK\x03\x04";
// What torch.save wrote before PyTorch 1.6 starts with a pickle of a magic number.
constexpr std::string_view kMagicNumber = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::uint64_t kMaxPickleBytes = std::uint64_t{64} << 20U;

struct Storage {
  std::uint64_t bytes;
  std::function<void(std::span<char>)> read;
  std::uint32_t crc = 0;  // PyTorch writes 0 if it is told to compute none.
};

void require_crc(std::span<const char> bytes, std::uint32_t expected, const std::string& what) {
  if (expected == 0) return;
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  if (crc.checksum() != expected) throw Error("{} is damaged, and does not match its CRC.", what);
}

using Storages = std::map<std::string, Storage>;

// Many tensors may be views of one storage, so we keep the last storage that was read.
class LatestStorage {
 public:
  char* load(const std::string& key, const Storage& storage) {
    char* memory = buffer_.at_least(storage.bytes);
    if (std::exchange(key_, std::nullopt) != key) storage.read({memory, storage.bytes});
    key_ = key;
    return memory;
  }

  void verify(const std::string& key, const Storage& storage, const std::string& tensor) {
    if (storage.crc == 0 || verified_.contains(key)) return;
    require_crc({load(key, storage), storage.bytes}, storage.crc, fmt::format("'{}'", tensor));
    verified_.insert(key);
  }

 private:
  std::set<std::string> verified_;
  HostBuffer buffer_;
  std::optional<std::string> key_;
};

StoredTensors views_of(const Storages& storages, const pickle::Graph& graph) {
  const auto latest = std::make_shared<LatestStorage>();
  StoredTensors tensors;
  for (const auto& [name, view] : find_tensors(graph)) {
    const auto storage = storages.find(view.storage);
    if (storage == storages.end() || storage->second.bytes < view.reach_bytes) {
      throw Error("it lacks the values of '{}', or some of them.", name);
    }
    tensors[name] = {view.dtype->type, view.shape,
                     [latest, view, storage = storage->second](const at::Tensor& host) {
                       if (host.numel() == 0) return;
                       char* first =
                           latest->load(view.storage, storage) + view.offset * view.dtype->bytes;
                       host.copy_(at::from_blob(first, view.shape, view.strides, view.dtype->type));
                     }};
    tensors[name].is_in_list = view.is_in_list;
    tensors[name].verify = [latest, name, key = view.storage, storage = storage->second] {
      latest->verify(key, storage, name);
    };
  }
  return tensors;
}

template <class Call>
auto from_zip(Call call) {
  try {
    return call();
  } catch (const c10::Error& error) {
    const std::string_view reason = error.what_without_backtrace();
    throw Error("it is damaged, or no archive of PyTorch's ({}).",
                reason.substr(0, std::min(reason.find('\n'), reason.find(". This is"))));
  }
}

// The CRCs of an archive of torch.save, by the records' names within its one folder.
std::map<std::string, std::uint32_t> list_records(const DiskFile& file) {
  std::map<std::string, std::uint32_t> crcs;
  const auto read = [&](std::uint64_t offset, std::size_t bytes) {
    return file.read_at(offset, bytes);
  };
  for (const auto& [name, crc] : read_zip_directory(file.size(), read)) {
    crcs[name.substr(name.find('/') + 1)] = crc;
  }
  if (crcs.contains("data.pkl")) return crcs;
  if (crcs.contains("archive_format") || crcs.contains("serialized_exported_program.json")) {
    throw OtherFormat(
        "it is a .pt2 archive of torch.export, which holds a program. In Python, save "
        "torch.export.load(path).state_dict with torch.save.");
  }
  throw OtherFormat(
      "it is a zip that torch.save has not written, as it has no data.pkl. Unpack it, or save the "
      "weights with torch.save or safetensors.");
}

StoredTensors open_zip(const std::filesystem::path& path, const DiskFile& file) {
  const std::uint64_t file_bytes = file.size();
  std::map<std::string, std::uint32_t> crcs = list_records(file);
  const auto zip = std::make_shared<caffe2::serialize::PyTorchStreamReader>(path.string());
  const auto record = [&](const std::string& name, std::uint64_t max_bytes) {
    const Storage found{zip->getRecordSize(name),
                        [zip, name](std::span<char> into) {
                          from_zip([&] { zip->getRecord(name, into.data(), into.size()); });
                        },
                        crcs[name]};
    if (found.bytes > max_bytes) {
      throw Error("its {} would take {} bytes, of at most {}.", name, found.bytes, max_bytes);
    }
    return found;
  };
  const auto text_of = [&](const std::string& name) {
    const Storage found = record(name, kMaxPickleBytes);
    std::string text(found.bytes, '\0');
    found.read(text);
    require_crc(text, found.crc, "its " + name);
    return text;
  };
  if (zip->hasRecord("byteorder") && text_of("byteorder") != "little") {
    throw Error("it was saved on a big-endian machine.");
  }
  const std::string pickled = text_of("data.pkl");
  const pickle::Graph graph = pickle::parse(pickled);
  Storages storages;
  for (const auto& [key, value_bytes] : find_storages(graph)) {
    // PyTorch does not compress storages, so a size that is larger than the file is invalid.
    if (zip->hasRecord("data/" + key)) storages[key] = record("data/" + key, file_bytes);
  }
  return views_of(storages, graph);
}

// Five pickles, and then each storage after its count of values.
StoredTensors open_before_zip(const std::shared_ptr<const DiskFile>& file) {
  const std::string start = file->read_at(0, std::min(file->size(), kMaxPickleBytes));
  std::uint64_t offset = 0;
  const auto next_pickle = [&] {
    pickle::Graph graph = pickle::parse(std::string_view(start).substr(offset));
    offset += graph.bytes;
    return graph;
  };
  for (int preamble = 0; preamble < 3; ++preamble) next_pickle();
  const pickle::Graph graph = next_pickle();
  const pickle::Graph order = next_pickle();

  const auto value_bytes = find_storages(graph);
  Storages storages;
  for (const pickle::Id key : order[order.root].items) {
    const auto storage = value_bytes.find(std::string(order[key].text));
    if (storage == value_bytes.end()) throw Error("it has a storage of an unknown dtype.");
    std::uint64_t count = 0;
    file->read_at(offset, {reinterpret_cast<char*>(&count), sizeof count});
    offset += sizeof count;
    if (count > (file->size() - offset) / storage->second) {
      throw Error("it is cut short after {} bytes.", file->size());
    }
    storages[storage->first] = {count * storage->second,
                                [file, offset](auto into) { file->read_at(offset, into); }};
    offset += count * storage->second;
  }
  return views_of(storages, graph);
}

}  // namespace

bool is_torch_file(std::string_view start) {
  return start.starts_with(kZipStart) ||
         (start.starts_with('\x80') && start.find(kMagicNumber) != std::string_view::npos);
}

StoredTensors open_torch_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const DiskFile>(DiskFile::open(path));
  if (file->read_at(0, kZipStart.size()) != kZipStart) return open_before_zip(file);
  return from_zip([&] { return open_zip(path, *file); });
}

}  // namespace ddplaunch
