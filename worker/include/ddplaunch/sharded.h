#pragma once

#include <ddplaunch/context.h>
#include <ddplaunch/detail/sharded_module.h>

namespace ddplaunch {

// FSDP for one block. It holds a shard of each of the block's parameters, under the same names, and
// all-gathers them for forward and backward. Register it in the block's place, and replicate.
//
// Its forward is collective, and so is every ctx.backward that passes through it.
template <class Block>
class Sharded : public torch::nn::ModuleHolder<typename detail::ShardedImplOf<Block>::Type> {
  using Holder = torch::nn::ModuleHolder<typename detail::ShardedImplOf<Block>::Type>;
  using Contained = detail::ShardedImplOf<Block>::Contained;

 public:
  // Collective. Keeps this rank's shard of rank 0's weights and frees the rest, so initialize them
  // first. `block` is a holder or a shared_ptr. From now on, only this module may call it.
  Sharded(Context& ctx, const torch::nn::ModuleHolder<Contained>& block)
      : Holder(ctx, block.ptr()) {}
  // For `Sharded<Block> member = nullptr`, and for what register_module returns.
  Sharded(std::nullptr_t) : Holder(nullptr) {}
  Sharded(std::shared_ptr<typename Holder::ContainedType> module) : Holder(std::move(module)) {}

  // Unlike ->forward(), this knows the default arguments and overloads of the block's forward.
  template <class... Arguments>
  auto operator()(Arguments&&... arguments) {
    return (**this)(std::forward<Arguments>(arguments)...);
  }
};

template <class Block>
Sharded(Context&, Block) -> Sharded<Block>;
template <class Block>
Sharded(Context&, std::shared_ptr<Block>) -> Sharded<Block>;

}  // namespace ddplaunch
