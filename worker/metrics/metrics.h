#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/comm/process_group.h"
#include "worker/metrics/metric_files.h"

namespace ddplaunch {

// Collects logged values, and periodically prints, displays and stores their means.
class Metrics {
 public:
  Metrics(const ProcessGroup& group, const StatusReporter& status, const RankInfo& info,
          const Settings& settings);

  // Without weights, each rank's mean counts the same, however many values the rank has logged.
  void log(std::string_view name, double value, std::optional<double> weight = std::nullopt);
  void log(std::string_view name, const at::Tensor& value,
           std::optional<double> weight = std::nullopt);
  void log(std::string_view name, const at::Tensor& value, const at::Tensor& weight);

  // The loss of an empty slice is NaN, and must not spoil the other ranks' mean if it is logged.
  void on_backward(const at::Tensor& loss, bool has_samples);

  // Collective, though it communicates only when a line is due.
  void on_step(std::int64_t step);
  void resume_at(std::int64_t step);

  // This rank's means since the last line, for finish() on rank 0.
  WeightedMeans take_means();
  void finish(std::int64_t step, const std::vector<WeightedMeans>& means_of_ranks);

 private:
  struct Series {
    double host_sum = 0;
    at::Tensor device_sum;  // Read only for a line, since reading waits for the device.
    at::Tensor device_weight;
    double weight = 0;
    bool is_weighted = false;
  };

  // Adds the weight to the series of that name. Null if the weight is 0.
  Series* count(std::string_view name, std::optional<double> weight);
  void report(std::int64_t step, const Means& means);
  void print();

  const ProcessGroup& group_;
  const StatusReporter& status_;
  std::optional<int> every_steps_;
  std::map<std::string, Series, std::less<>> series_;
  std::deque<at::Tensor> left_out_;
  std::optional<MetricFiles> files_;  // Only rank 0 has them.
  Means latest_;
  std::optional<std::string> unprinted_;
  std::chrono::steady_clock::time_point last_print_ = std::chrono::steady_clock::now();
  std::int64_t due_step_;
  std::int64_t last_step_ = 0;
  std::chrono::steady_clock::time_point last_time_ = std::chrono::steady_clock::now();
};

}  // namespace ddplaunch
