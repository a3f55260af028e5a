#pragma once

#include <ddplaunch/arrow.h>
#include <ddplaunch/ddplaunch.h>
#include <ddplaunch/webdataset.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>

// What the manual's C++ takes for granted.

struct ManualNetImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& input);

  torch::nn::Linear encoder = nullptr;
  torch::nn::Linear decoder = nullptr;
};
TORCH_MODULE(ManualNet);

extern ddplaunch::Context& ctx;
extern ManualNet net;
extern ddplaunch::AdamW optimizer;
extern torch::data::datasets::MNIST dataset;
extern ddplaunch::Loader<torch::data::Example<>> loader;
extern ddplaunch::Loader<torch::data::Example<>> test_loader;
extern ddplaunch::Checkpoints checkpoints;
extern torch::data::Example<> batch;
extern torch::Tensor loss;
extern torch::Tensor x;
extern torch::Tensor y;
