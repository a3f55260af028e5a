#pragma once

#include <ddplaunch/detail/batch.h>
#include <ddplaunch/detail/export.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace ddplaunch {
class Context;
class FsdpScheduler;
class FsdpBlock;
}  // namespace ddplaunch

// The implementation of Sharded.
namespace ddplaunch::detail {

template <class T>
void find_outputs(T& part, std::vector<at::Tensor*>& found) {
  if constexpr (std::same_as<T, at::Tensor>) {
    found.push_back(&part);
  } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
    std::apply([&](auto&... parts) { (find_outputs(parts, found), ...); }, part);
  } else if constexpr (kIsA<T, std::vector>) {
    for (auto& element : part) find_outputs(element, found);
  } else if constexpr (kIsA<T, std::optional>) {
    if (part) find_outputs(*part, found);
  } else {
    static_assert(PlainValue<T>,
                  "ddplaunch cannot find the tensors in what this block's forward returns. Return "
                  "tensors, or tuples, vectors or optionals of them.");
  }
}

class DDPLAUNCH_API ShardedModule : public torch::nn::Module {
 public:
  ShardedModule(Context& ctx, std::shared_ptr<torch::nn::Module> block);
  void train(bool on = true) override;

 protected:
  template <class Block, class... Arguments>
  auto call(Arguments&&... arguments) {
    auto& block = static_cast<Block&>(*block_);
    std::optional<decltype(block.forward(std::forward<Arguments>(arguments)...))> result;
    run([&] {
      std::vector<at::Tensor*> outputs;
      find_outputs(result.emplace(block.forward(std::forward<Arguments>(arguments)...)), outputs);
      return outputs;
    });
    return std::move(result).value();  // NOLINT(bugprone-unchecked-optional-access)
  }

 private:
  void run(const std::function<std::vector<at::Tensor*>()>& forward);

  std::shared_ptr<torch::nn::Module> block_;
  FsdpScheduler* fsdp_;
  std::shared_ptr<FsdpBlock> weights_;
};

// torch::nn::Sequential can hold a module only if its forward is one plain function.
template <class Block, class Signature>
class ShardedAs;

template <class Block, class Result, class... Parameters>
class ShardedAs<Block, std::function<Result(Parameters...)>> : public ShardedModule {
 public:
  using ShardedModule::ShardedModule;

  Result forward(Parameters... arguments) {
    return (*this)(std::forward<Parameters>(arguments)...);
  }
  template <class... Arguments>
  auto operator()(Arguments&&... arguments) {
    return call<Block>(std::forward<Arguments>(arguments)...);
  }
};

template <class Class, class Result, class... Parameters>
std::function<Result(Parameters...)> signature_of(Result (Class::*)(Parameters...));
template <class Class, class Result, class... Parameters>
std::function<Result(Parameters...)> signature_of(Result (Class::*)(Parameters...) const);

template <class Block>
struct ShardedImplOf {
  using Contained = Block;
  using Type = ShardedAs<Block, std::function<at::Tensor(const at::Tensor&)>>;
};

template <class Block>
  requires requires { signature_of(&Block::forward); }
struct ShardedImplOf<Block> {
  using Contained = Block;
  using Type = ShardedAs<Block, decltype(signature_of(&Block::forward))>;
};

template <class Holder>
  requires requires { typename Holder::ContainedType; } &&
           (!requires { signature_of(&Holder::forward); })
struct ShardedImplOf<Holder> : ShardedImplOf<typename Holder::ContainedType> {};

}  // namespace ddplaunch::detail
