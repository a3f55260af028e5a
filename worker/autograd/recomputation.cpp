#include "worker/autograd/recomputation.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <utility>

#include "common/error.h"
#include "worker/capture/recording.h"

namespace ddplaunch {
namespace {

thread_local Recomputation* current_recomputation = nullptr;

Error different_rerun() {
  return Error(
      "a function of ddplaunch::recompute has done other work in backward than in forward. Capture "
      "local variables by value, and keep train() and requires_grad the same until backward.");
}

}  // namespace

// One tensor that the graph has saved.
struct Recomputation::Saved {
  at::Tensor tensor;  // Undefined from the end of the first run until the rerun.
  std::vector<std::int64_t> shape;
  std::int64_t version = 0;
  bool was_overwritten = false;
};

class Recomputation::Hooks final : public SavedTensorHooks {
 public:
  explicit Hooks(std::shared_ptr<Recomputation> owner)
      : owner_(std::move(owner)), is_of_rerun_(owner_->is_rerun_) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    *saved_ = {tensor.tensor_data(), tensor.sizes().vec(), version_of(tensor)};
    owner_->saved_in_this_run_.push_back(saved_);
  }

  at::Tensor call_unpack_hook() override {
    const std::scoped_lock lock(owner_->mutex_);
    if (current() == owner_.get() && saved_->tensor.defined()) return saved_->tensor;
    if (is_of_rerun_) {
      throw Error(
          "the loss uses a tensor that a function of ddplaunch::recompute has stored while it ran "
          "again in backward. Return that tensor from the function instead.");
    }
    if (!saved_->tensor.defined()) owner_->rerun();
    if (saved_->was_overwritten) {
      throw Error(
          "a function of ddplaunch::recompute changes a tensor of shape {} in place, and its "
          "gradient needs the earlier values. Use an operator that is not in place there.",
          saved_->shape);
    }
    // Unless the graph is retained, autograd destroys this object after the node has run.
    return backward_retains_graph() ? std::exchange(saved_->tensor, {}) : saved_->tensor;
  }

 private:
  std::shared_ptr<Recomputation> owner_;
  bool is_of_rerun_;
  std::shared_ptr<Saved> saved_ = std::make_shared<Saved>();
};

Recomputation* Recomputation::current() { return current_recomputation; }

Recomputation::Pause::Pause() : paused_(std::exchange(current_recomputation, nullptr)) {}
Recomputation::Pause::~Pause() { current_recomputation = paused_; }

std::unique_ptr<SavedTensorHooks> Recomputation::hooks_for_current() {
  return current() != nullptr ? std::make_unique<Hooks>(current()->shared_from_this()) : nullptr;
}

std::vector<at::Tensor> Recomputation::communicate_once(
    const std::function<std::vector<at::Tensor>()>& collective) {
  Recomputation* self = current();
  if (self == nullptr) return collective();
  const Pause pause;
  if (!self->is_rerun_) return self->communicated_.emplace_back(collective());
  if (self->next_communicated_ == self->communicated_.size()) throw different_rerun();
  return self->communicated_[self->next_communicated_++];
}

Recomputation::Recomputation(const std::vector<at::Tensor>& inputs, detail::RunAgain again)
    : inputs_(inputs.size()), again_(std::move(again)) {
  install_saved_tensor_hooks<&hooks_for_current>();
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& input = inputs[index];
    if (!input.defined()) continue;
    inputs_[index] = {input.tensor_data(), input.requires_grad(),
                      input.is_inference() ? 0 : version_of(input)};
  }
}

// Autocast's cache would keep the 16-bit copy of every weight and input until the step.
void Recomputation::run(const std::function<void()>& function) {
  const auto at_exit =
      c10::make_scope_exit([this, outer = std::exchange(current_recomputation, this),
                            had_cache = at::autocast::is_autocast_cache_enabled()] {
        current_recomputation = outer;
        at::autocast::set_autocast_cache_enabled(had_cache);
        for (const auto& saved : std::exchange(saved_in_this_run_, {})) saved->tensor.reset();
      });
  at::autocast::set_autocast_cache_enabled(false);
  function();
}

void Recomputation::run_first(const detail::Forward& forward) {
  std::vector<at::Tensor*> outputs;
  run([&] {
    record_.record([&] { outputs = forward(); });
    saved_.assign(saved_in_this_run_.begin(), saved_in_this_run_.end());
  });
  if (const auto finish = std::exchange(on_outputs, nullptr)) finish(outputs);
}

void Recomputation::rerun() {
  const std::scoped_lock lock(mutex_);
  const Pause not_in_another;
  const at::ThreadLocalStateGuard as_in_forward(thread_state_);
  is_rerun_ = true;
  next_communicated_ = 0;
  run([&] {
    record_.replay([&] {
      again_(inputs_for_rerun());
      take_over();
    });
  });
}

std::vector<at::Tensor> Recomputation::inputs_for_rerun() const {
  std::vector<at::Tensor> inputs;
  for (const auto& [values, requires_grad, version] : inputs_) {
    at::Tensor& input = inputs.emplace_back(values);
    if (!values.defined() || values.is_inference()) continue;
    if (!record_.changes(values) && version_of(values) != version) {
      throw Error(
          "an argument of ddplaunch::recompute, of shape {}, was changed in place before backward. "
          "Write x = x + y there, and not x += y.",
          values.sizes().vec());
    }
    input = values.tensor_data().set_requires_grad(requires_grad);
    if (record_.changes(values)) input = input.clone();  // A leaf must not be changed in place.
  }
  return inputs;
}

void Recomputation::take_over() {
  if (saved_in_this_run_.size() != saved_.size()) throw different_rerun();
  for (std::size_t index = 0; index < saved_.size(); ++index) {
    const std::shared_ptr<Saved> wanted = saved_[index].lock();
    if (!wanted) continue;
    const Saved& made = *saved_in_this_run_[index];
    if (made.shape != wanted->shape) throw different_rerun();
    wanted->was_overwritten = version_of(made.tensor) != made.version;
    // A buffer is about to get its present values back.
    wanted->tensor = record_.changes(made.tensor) ? made.tensor.clone() : made.tensor;
  }
}

// A call inside another needs no rerun of its own.
void detail::run_without_activations(const std::vector<at::Tensor>& inputs, const Forward& forward,
                                     RunAgain again) {
  if (!at::GradMode::is_enabled() || Recomputation::current() != nullptr) {
    forward();
    return;
  }
  refuse_in_captured_step("ddplaunch::recompute sets the random generator", "Use one of the two.");
  std::make_shared<Recomputation>(inputs, std::move(again))->run_first(forward);
}

}  // namespace ddplaunch
