#include "worker/data/prefetcher.h"

#include <utility>

namespace ddplaunch {

Prefetcher::Prefetcher(std::size_t threads, NextTask next_task)
    : next_task_(std::move(next_task)), queues_(threads) {
  for (std::size_t task = 0; task < kDepth * threads; ++task) submit();
  threads_.reserve(threads);
  for (std::size_t thread = 0; thread < threads; ++thread) {
    threads_.emplace_back([this, thread](const std::stop_token& stop) { work(stop, thread); });
  }
}

void Prefetcher::submit() {
  Task task = next_task_();
  if (!task) return;
  const std::scoped_lock lock(mutex_);
  auto& queue = queues_[submitted_++ % queues_.size()];
  results_.push_back(queue.emplace_back(std::move(task)).get_future());
  has_work_.notify_all();
}

void Prefetcher::work(const std::stop_token& stop, std::size_t thread) {
  auto& queue = queues_[thread];
  while (true) {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, stop, [&] { return !queue.empty(); });
    if (stop.stop_requested()) return;
    auto task = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    task(thread);
  }
}

Prefetcher::Item Prefetcher::next() {
  if (queues_.empty()) {
    const Task task = next_task_();
    return task ? task(0) : nullptr;
  }
  if (results_.empty()) return nullptr;
  std::future<Item> result = std::move(results_.front());
  results_.pop_front();
  result.wait();
  submit();
  return result.get();
}

}  // namespace ddplaunch
