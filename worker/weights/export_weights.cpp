#include <ATen/ATen.h>
#include <ddplaunch/weights.h>

#include <optional>
#include <set>

#include "common/files.h"
#include "common/random.h"
#include "worker/comm/collectives.h"
#include "worker/formats/safetensors_file.h"
#include "worker/model/model.h"
#include "worker/model/parameter_registry.h"

namespace ddplaunch {
namespace {

constexpr const char* kExportCall =
    "export_weights, which with Sharded blocks or parallel layers every rank calls";

// Holds one tensor on the host at a time, and adds nothing to a device.
class Export {
 public:
  Export(detail::ModuleRef module, const ExportOptions& options, const ExportFilter& filter) {
    // A tied weight goes under each of its names, as load_state_dict asks for them all.
    for (const NamedTensor& own : tensors_of(module)) {
      const Layout layout = ParameterRegistry::active().layout_of(own.tensor);
      if (layout.is_divided()) group_ = &layout.mesh->world();
      for (const std::string& name : own.names) {
        const std::optional<std::string> key = filter ? filter(name) : name;
        if (!key) continue;
        add(name, *key, own.tensor, layout);
        if (options.tied_once) break;
      }
    }
    if (filter) check_selection(module);
  }

  // If the ranks export together, only rank 0 runs `work`, and all ranks throw if it fails.
  void on_disk(const std::function<void()>& work) const {
    if (group_ == nullptr) {
      work();
      return;
    }
    group_->checker().begin(kExportCall);
    fail_together(*group_, group_->rank() == 0 ? work : [] {});
  }

  SafetensorsPlan plan() const { return SafetensorsPlan(tensors_); }

  void write(const std::filesystem::path& path, const SafetensorsPlan& plan) const {
    std::optional<DiskFile> file;
    on_disk([&] { file.emplace(DiskFile::create(path)).append(plan.head); });
    HostBuffer staging;
    for (const auto& field : plan.fields) {
      char* values = staging.at_least(field.bytes);
      const auto shard = shards_.find(field.name);
      if (shard != shards_.end()) {
        ParameterRegistry::active()
            .layout_of(shard->second)
            .gather(shard->second, at::from_blob(values, field.shape, field.dtype->type),
                    "export_weights");
      }
      on_disk([&] {
        if (shard == shards_.end()) plan.copy_out(field, values);
        file->append({values, field.bytes});
      });
    }
    on_disk([&] { file->sync(); });
  }

 private:
  void add(const std::string& name, const std::string& key, const at::Tensor& tensor,
           const Layout& layout) {
    if (key.empty() || key == "__metadata__") {
      throw Error(kExitUsage,
                  "export_weights' filter gives '{}' the key '{}', which safetensors cannot hold. "
                  "To leave a tensor out, return std::nullopt.",
                  name, key);
    }
    if (const auto [first, is_new] = names_.emplace(key, name); !is_new) {
      throw Error(
          kExitUsage,
          "export_weights' filter gives both '{}' and '{}' the key '{}'. Give each its own.",
          first->second, name, key);
    }
    tensors_[key] = tensor;
    if (!layout.is_divided()) return;
    tensors_[key] = at::empty({}, tensor.dtype()).expand(layout.full_shape(tensor));
    shards_[key] = tensor;
  }

  void check_selection(detail::ModuleRef module) const {
    if (group_ != nullptr) {
      std::vector<std::string> facts;
      facts.reserve(names_.size());
      for (const auto& [key, name] : names_) {
        facts.push_back(fmt::format("'{}' as '{}'", name, key));
      }
      group_->checker().begin(kExportCall);
      fail_together(*group_, [&] {
        require_same_as_main(*group_, facts, "what export_weights' filter keeps",
                             "Give every rank the same filter.");
      });
    }
    if (!names_.empty()) return;
    const std::vector<NamedTensor> all = tensors_of(module);
    throw Error(kExitUsage,
                "export_weights' filter keeps none of the module's {} tensors{}. Return a key for "
                "each name that the file should have.",
                all.size(), all.empty() ? "" : fmt::format(", such as '{}'", all[0].name()));
  }

  std::map<std::string, std::string> names_;   // All three are by the key in the file.
  std::map<std::string, at::Tensor> tensors_;  // For a shard, only the full dtype and shape.
  std::map<std::string, at::Tensor> shards_;
  const ProcessGroup* group_ = nullptr;
};

}  // namespace

void export_weights(detail::ModuleRef module, const std::filesystem::path& path) {
  export_weights(module, path, {});
}

void export_weights(detail::ModuleRef module, const std::filesystem::path& path,
                    const ExportOptions& options) {
  export_weights(module, path, options, nullptr);
}

void export_weights(detail::ModuleRef module, const std::filesystem::path& path,
                    const ExportOptions& options, const ExportFilter& filter) {
  if (std::set<std::string>{".pt", ".pth", ".bin", ".json"}.contains(
          normalized(path.extension().string()))) {
    throw Error(kExitUsage,
                "export_weights writes safetensors, but {} is named as another format. End its "
                "name in .safetensors.",
                path.string());
  }
  const Export weights(module, options, filter);
  const SafetensorsPlan plan = weights.plan();
  // Several ranks may be doing this at once.
  const std::filesystem::path staging = fmt::format("{}.{}.part", path.string(), random_id());
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::error_code error;
  weights.on_disk([&] { create_directories(folder, error); });
  try {
    weights.write(staging, plan);
    weights.on_disk([&] {
      rename(staging, path, error);
      if (error) throw Error("cannot write {}: {}.", path.string(), error.message());
      sync_directory(folder);
    });
  } catch (const PeerError&) {
    remove(staging, error);
    throw;
  } catch (const Error& failure) {
    remove(staging, error);
    throw Error("{} Check the path, and the free space there.", failure.what());
  }
}

}  // namespace ddplaunch
