#pragma once

#include <ddplaunch/ddplaunch.h>

#include <cstdint>
#include <string>
#include <vector>

// Training steps, run and reported as peer_ddp.py does.

struct StepOptions {
  std::string workload;
  std::string mode = "default";
  int count = 0;  // 0 is the workload's own number. So it is for `batch`.
  int batch = 0;
  int times = 1;
  int tensor = 1;  // The mesh's axis, whose ranks are neighbours.
  bool full_size = false;
  bool float32 = false;
  bool logs = false;
  double learning_rate = 1e-5;
  std::string
      model{};  // A file of export_workload.py, in place of the model that is written in C++.
};

struct StepResult {
  double step_ms = 0;
  std::int64_t items = 0;
  std::vector<double> losses;
};

StepResult time_steps(ddplaunch::Context& ctx, const StepOptions& options);
// Trains on a token file. Rank 0 prints the largest share of its time that a rank spends in the
// loader.
void time_wait_for_data(ddplaunch::Context& ctx, const StepOptions& options,
                        const std::string& tokens);
// For the stand-in for CUDA. Rank 0 prints what one step has asked of its device.
void count_step(ddplaunch::Context& ctx, const StepOptions& options);
// Collective. Adds the ranks' peak memory.
void print_result(ddplaunch::Context& ctx, const StepResult& result);
void await_device(const ddplaunch::Context& ctx);
