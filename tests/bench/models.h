#pragma once

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <string>
#include <vector>

// As in peer_models.py.
struct Workload {
  torch::nn::Sequential model{nullptr};
  std::vector<std::int64_t> input_shape;  // One rank's micro-batch.
  int steps;
  std::int64_t classes = 10;
  int micro_batches = 1;
  bool reads_tokens = false;
  bool mixed_precision = false;

  torch::data::Example<> draw_batch() const;
};

struct WorkloadOptions {
  int times = 1;                                  // The layers of wide and transformer.
  bool full_size = false;                         // Of gpt2 and resnet50.
  ddplaunch::Context* sharding = nullptr;         // Set, each block is a Sharded.
  ddplaunch::Context* tensor_parallel = nullptr;  // Set, wide and transformer have parallel layers.
};

// All but the model.
Workload describe_workload(const std::string& name, bool full_size);
// The peer's layers in the peer's order, so that a seed gives the same weights.
Workload make_workload(const std::string& name, const WorkloadOptions& options = {});
