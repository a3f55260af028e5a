#include "worker/compiled/model_file.h"

#include <ATen/ATen.h>
#include <ddplaunch/failure.h>
#include <torch/version.h>

#include <map>

#include "common/files.h"
#include "worker/compat/tensors.h"
#include "worker/formats/torch_file.h"

namespace ddplaunch {
namespace {

constexpr const char* kCopyAdvice = "Copy or export it again.";

// A restart cannot mend the file.
template <class Read>
auto or_refuse(const std::filesystem::path& path, const char* advice, const Read& read) {
  try {
    return read();
  } catch (const FileError& error) {
    throw PermanentFailure(error.what());
  } catch (const Error& error) {
    throw PermanentFailure(fmt::format("cannot load {}: {}{}{}", path.string(), error.what(),
                                       *advice ? " " : "", advice));
  }
}

StoredTensors open_records(const std::filesystem::path& path) {
  constexpr const char* kAdvice = "Make it with ddplaunch.export in Python.";
  const DiskFile file = or_refuse(path, "", [&] { return DiskFile::open(path); });
  StoredTensors records;
  if (is_torch_file(file.read_at(0, std::min<std::size_t>(file.size(), 32)))) {
    records = or_refuse(path, kCopyAdvice, [&] {
      try {
        return open_torch_file(path);
      } catch (const OtherFormat&) {
        return StoredTensors();
      }
    });
  }
  if (records.contains(kCompiledManifestKey)) return records;
  throw PermanentFailure(fmt::format("{} is no exported model. {}", path.string(), kAdvice));
}

}  // namespace

ModelFile::ModelFile(std::filesystem::path path)
    : path_(std::move(path)), records_(open_records(path_)) {
  const std::string text = read_bytes(kCompiledManifestKey);
  or_refuse(path_, "", [&] {
    manifest_ = ddpm::decode_manifest(text);
    ddpm::require_runnable(
        manifest_,
        fmt::format("{}.{}.{}", TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, TORCH_VERSION_PATCH),
        ddpm::processor_level());
  });
}

const StoredTensor& ModelFile::verified(const std::string& key) const {
  return *or_refuse(path_, kCopyAdvice, [&] {
    const auto found = records_.find(key);
    if (found == records_.end()) throw Error("it lacks '{}'.", key);
    found->second.verify();
    return &found->second;
  });
}

std::string ModelFile::read_bytes(const std::string& key) const {
  const at::Tensor bytes = verified(key).read();
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

std::vector<std::shared_ptr<const CompiledGraph>> ModelFile::read_graphs() const {
  std::map<std::size_t, std::shared_ptr<CompiledLibrary>> libraries;
  const auto library_of = [&](const ddpm::Pass& pass) {
    std::shared_ptr<CompiledLibrary>& library = libraries[pass.code];
    if (library) return library;
    const std::string operators = fmt::format("{}operators/{}", kCompiledPrefix, pass.code);
    return library = std::make_shared<CompiledLibrary>(
               read_bytes(fmt::format("{}library/{}", kCompiledPrefix, pass.code)),
               records_.contains(operators) ? read_bytes(operators) : "", manifest_.target.device);
  };
  std::vector<std::shared_ptr<const CompiledGraph>> graphs;
  for (const ddpm::Graph& plan : manifest_.graphs) {
    const auto graph = std::make_shared<CompiledGraph>();
    graph->name = fmt::format("{} (graph {})", manifest_.class_name, graphs.size());
    graph->plan = plan;
    graph->forward = library_of(plan.forward);
    if (plan.backward) graph->backward = library_of(*plan.backward);
    graphs.push_back(graph);
  }
  return graphs;
}

at::Tensor ModelFile::read_state(const ddpm::StateEntry& entry) const {
  const StoredTensor& stored = verified(entry.names.at(0));
  at::Tensor tensor = at::empty_strided(stored.shape, entry.strides, stored.dtype);
  if (!tensor.is_non_overlapping_and_dense()) return stored.read();
  stored.fill(tensor);
  return tensor;
}

}  // namespace ddplaunch
