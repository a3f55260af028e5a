#pragma once

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <string>
#include <vector>

struct Workload {
  torch::nn::Sequential model;
  std::vector<std::int64_t> input_shape;  // Of one rank.
  int steps;
};

// As in peer_ddp.py: the same layers, in the same order, so that a seed gives the same weights.
Workload make_workload(const std::string& name, int times = 1,
                       ddplaunch::Context* sharding = nullptr);
