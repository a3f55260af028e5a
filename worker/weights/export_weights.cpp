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

// Holds one tensor on the host at a time, and adds nothing to a device.
class Export {
 public:
  Export(detail::ModuleRef module, const ExportOptions& options) {
    // A tied weight goes under each of its names, as load_state_dict asks for them all.
    for (const NamedTensor& own : tensors_of(module)) {
      const ShardSpec* shard = ParameterRegistry::active().fsdp_sharding_of(own.tensor);
      for (const std::string& name : own.names) {
        if (options.tied_once && name != own.name()) break;
        tensors_[name] = own.tensor;
        if (shard == nullptr) continue;
        group_ = &shard->group;
        shards_[name] =
            std::exchange(tensors_[name], at::empty({}, own.tensor.dtype()).expand(shard->shape));
      }
    }
  }

  // If the ranks export together, only rank 0 runs `work`, and all ranks throw if it fails.
  void on_disk(const std::function<void()>& work) const {
    if (group_ == nullptr) {
      work();
      return;
    }
    group_->checker().begin("export_weights, which with Sharded blocks every rank calls");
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
        const at::Tensor full = at::from_blob(values, field.shape, field.dtype->type);
        start_all_gather(*group_, "export_weights", {shard->second.variable_data().view(-1).cpu()},
                         {full.numel()})({full});
      }
      on_disk([&] {
        if (shard == shards_.end()) plan.copy_out(field, values);
        file->append({values, field.bytes});
      });
    }
    on_disk([&] { file->sync(); });
  }

 private:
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
  if (std::set<std::string>{".pt", ".pth", ".bin", ".json"}.contains(
          normalized(path.extension().string()))) {
    throw Error(kExitUsage,
                "export_weights writes safetensors, but {} is named as another format. End its "
                "name in .safetensors.",
                path.string());
  }
  const Export weights(module, options);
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
