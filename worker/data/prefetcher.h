#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace ddplaunch {

// Runs a sequence of tasks on several threads before their results are needed, and returns the
// results in order. Task i runs on thread i % threads.
class Prefetcher {
 public:
  using Item = std::shared_ptr<void>;
  using Task = std::function<Item(std::size_t thread)>;
  // Called on the consumer's thread. An empty Task ends the sequence.
  using NextTask = std::function<Task()>;

  // How many tasks each thread may be ahead of the consumer.
  static constexpr std::size_t kDepth = 2;

  // With no threads, next() runs each task itself, as thread 0.
  Prefetcher(std::size_t threads, NextTask next_task);

  // Blocks for the next result, or throws what its task threw. Null at the end of the sequence.
  Item next();

 private:
  void submit();
  void work(const std::stop_token& stop, std::size_t thread);

  NextTask next_task_;
  std::size_t submitted_ = 0;
  std::deque<std::future<Item>> results_;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::vector<std::deque<std::packaged_task<Item(std::size_t)>>> queues_;  // One for each thread.
  std::vector<std::jthread> threads_;  // Last, so that the threads end first.
};

}  // namespace ddplaunch
