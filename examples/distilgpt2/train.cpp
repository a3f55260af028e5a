// Fine-tunes a language model for one epoch. Its argument is the folder that export_distilgpt2.py
// has filled. Afterwards, from_pretrained loads that folder.

#include <ddplaunch/ddplaunch.h>
#include <torch/serialize.h>

#include <fstream>

namespace {

int train(ddplaunch::Context& ctx) {
  const std::filesystem::path folder = ctx.args().size() == 1 ? ctx.args()[0] : "";
  std::ifstream file(folder / "data.pt", std::ios::binary);
  if (!file) {
    throw ddplaunch::PermanentFailure("give the folder that export_distilgpt2.py has filled.");
  }
  const auto data = torch::pickle_load({std::istreambuf_iterator(file), {}}).toGenericDict();

  ctx.seed(0);
  ddplaunch::CompiledModule net(folder / "model.ddpm");
  ctx.replicate(net, {.split = ddplaunch::Split::kState});
  ddplaunch::AdamW optimizer(net->parameters(), torch::optim::AdamWOptions(5e-5));
  auto loader = ctx.loader(data.at("tokens").toTensor(), data.at("mask").toTensor(),
                           {.global_batch_size = 8, .dummy_batches = true});

  for (const auto& batch : loader) {
    const auto longest = batch.target.sum(1).max().item<std::int64_t>();
    const auto tokens = batch.data.slice(1, 0, longest);
    const auto mask = batch.target.slice(1, 0, longest);
    const auto loss = net->forward_named({{"input_ids", tokens},
                                          {"attention_mask", mask},
                                          {"labels", tokens.masked_fill(mask == 0, -100)}})
                          .at("loss");
    // The loss is a mean over the predicted tokens, which are all but each sample's first.
    const auto predicted = mask.slice(1, 1).sum() * (loader.slice_size() > 0 ? 1 : 0);
    optimizer.zero_grad();
    ctx.backward(loss, {.weight = predicted});
    ctx.clip_and_step(optimizer, 1.0);
    ctx.log("loss", loss, predicted);
    ctx.step();
  }
  if (ctx.is_main()) ddplaunch::export_weights(net, folder / "model.safetensors");
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
