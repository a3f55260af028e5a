#pragma once

#include <ddplaunch/detail/export.h>
#include <ddplaunch/detail/outputs.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <functional>
#include <memory>
#include <utility>

namespace ddplaunch {
class Context;
class FsdpScheduler;
class FsdpBlock;
}  // namespace ddplaunch

// The implementation of Sharded.
namespace ddplaunch::detail {

// Has a block's shards, buffers and children under their own names. A parameter may also be whole.
class DDPLAUNCH_API ModuleOfShards : public torch::nn::Module {
 public:
  using Module::Module;

  // Collective, so that torch::save writes full weights.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
};

class DDPLAUNCH_API ShardedModule : public ModuleOfShards {
 public:
  ShardedModule(Context& ctx, std::shared_ptr<torch::nn::Module> block);
  void train(bool on = true) override;

 protected:
  template <class Block, class... Arguments>
  auto call(Arguments&&... arguments) {
    auto& block = static_cast<Block&>(*block_);
    return with_outputs([this](const Forward& forward) { run(forward); },
                        [&] { return block.forward(std::forward<Arguments>(arguments)...); });
  }

 private:
  void run(const Forward& forward);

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
