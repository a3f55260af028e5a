#pragma once

#include <ddplaunch/detail/tied_names.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/compiled/model_file.h"
#include "worker/parallel/data_parallel.h"

namespace ddplaunch {

// The state of a CompiledModule, and the calls of graphs that make up its forward.
class CompiledModel {
 public:
  explicit CompiledModel(const std::filesystem::path& path);

  const ddpm::Manifest& manifest() const { return manifest_; }

  // Reads the state into `root`, under Python's names. With `sharding`, each block keeps only its
  // shards before the next one is read.
  void load_into(detail::ModuleWithTiedNames& root, DataParallel* sharding, bool recompute);

  const ddpm::Mode& mode_of(const torch::nn::Module& root) const;
  Tensors forward(const ddpm::Mode& mode, const Tensors& inputs);

 private:
  struct State {
    at::Tensor registered;  // What the trainer sees: for a sharded weight, the shard.
    at::Tensor full;        // What the code reads.
    at::ScalarType dtype = at::ScalarType::Undefined;
  };

  void shard_blocks(DataParallel& parallel);
  void register_state(detail::ModuleWithTiedNames& root);
  DynamicSizes check_inputs(const ddpm::Mode& mode, const Tensors& inputs) const;
  void check_device(c10::Device device);
  void check_state(c10::Device device);
  Tensors run(const ddpm::Call& call, const Tensors& arguments, const DynamicSizes& sizes,
              c10::Device device);

  std::unique_ptr<ModelFile> file_;  // Until the state is read.
  std::string name_;
  ddpm::Manifest manifest_;
  std::vector<std::shared_ptr<const CompiledGraph>> graphs_;
  std::vector<State> state_;
  std::vector<std::shared_ptr<torch::nn::Module>> submodules_;
  FsdpScheduler* fsdp_ = nullptr;
  std::map<std::string, FsdpScheduler::Block> blocks_;
  bool recompute_ = false;
  std::optional<c10::Device> checked_device_;
};

}  // namespace ddplaunch
