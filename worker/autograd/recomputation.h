#pragma once

#include <ATen/ThreadLocalState.h>
#include <ddplaunch/recompute.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "worker/autograd/forward_record.h"
#include "worker/compat/saved_tensor_hooks.h"

namespace ddplaunch {

// One call of ddplaunch::recompute. The function builds its graph as usual, but the tensors that
// the graph saves are dropped. When backward first needs one, a rerun of the function makes them
// again.
//
// Only ranks whose loss needs it make the rerun, so the rerun must not communicate.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  // The one whose function this thread is running, or null.
  static Recomputation* current();
  static bool is_rerunning() { return current() != nullptr && current()->is_rerun_; }

  // While this lives, the thread's work does not count as part of the function.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Recomputation* paused_;
    ObserveOperators unobserved_{nullptr};
  };

  // Returns collective(). A rerun gets the first run's result instead, so do not change the result.
  static std::vector<at::Tensor> communicate_once(
      const std::function<std::vector<at::Tensor>()>& collective);

  Recomputation(const std::vector<at::Tensor>& inputs, detail::RunAgain again);

  void run_first(const detail::Forward& forward);
  void rerun();

  // If set during the first run, it gets the function's outputs at the end of that run.
  std::function<void(const std::vector<at::Tensor*>& outputs)> on_outputs;

 private:
  struct Input {
    at::Tensor values;
    bool requires_grad = false;
    std::int64_t version = 0;
  };
  struct Saved;
  class Hooks;

  static std::unique_ptr<SavedTensorHooks> hooks_for_current();
  void run(const std::function<void()>& function);
  std::vector<at::Tensor> inputs_for_rerun() const;
  void take_over();

  std::vector<Input> inputs_;
  detail::RunAgain again_;
  at::ThreadLocalState thread_state_;
  ForwardRecord record_;
  bool is_rerun_ = false;
  std::vector<std::weak_ptr<Saved>> saved_;  // By the first run, in order.
  std::vector<std::shared_ptr<Saved>> saved_in_this_run_;
  std::vector<std::vector<at::Tensor>> communicated_;
  std::size_t next_communicated_ = 0;
  std::recursive_mutex mutex_;  // Backward has a thread for each device.
};

}  // namespace ddplaunch
