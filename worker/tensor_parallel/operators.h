#pragma once

#include <torch/nn/options/loss.h>

#include "worker/comm/process_group.h"
#include "worker/formats/partition.h"

// The arithmetic of tensor-parallel layers. All are collective over a tensor group. `own` is this
// rank's range of the embedding's rows, or of the classes.
namespace ddplaunch {

// `padding_index` is a row of the full table, or -1.
at::Tensor parallel_embedding(const ProcessGroup& group, const at::Tensor& weight,
                              Partition::Range own, std::int64_t padding_index,
                              const at::Tensor& indices);

at::Tensor cross_entropy_of_parts(const ProcessGroup& group, const at::Tensor& logits,
                                  Partition::Range own, std::int64_t classes,
                                  const at::Tensor& targets,
                                  const torch::nn::CrossEntropyLossOptions& options);

}  // namespace ddplaunch
