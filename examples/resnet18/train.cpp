// Fine-tunes an image classifier for one epoch, with the loss outside the exported model. Its
// argument is the folder that export_resnet18.py has filled.

#include <ddplaunch/ddplaunch.h>
#include <torch/serialize.h>

#include <fstream>

namespace {

int train(ddplaunch::Context& ctx) {
  const std::filesystem::path folder = ctx.args().size() == 1 ? ctx.args()[0] : "";
  std::ifstream file(folder / "data.pt", std::ios::binary);
  if (!file) {
    throw ddplaunch::PermanentFailure("give the folder that export_resnet18.py has filled.");
  }
  const auto data = torch::pickle_load({std::istreambuf_iterator(file), {}}).toGenericDict();

  ddplaunch::CompiledModule net(folder / "model.ddpm");
  ctx.replicate(net);
  ddplaunch::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
  auto loader = ctx.loader(data.at("images").toTensor(), data.at("labels").toTensor(),
                           {.global_batch_size = 16, .dummy_batches = true});

  for (const auto& batch : loader) {
    const auto loss = torch::cross_entropy_loss(net->forward({batch.data}).at(0), batch.target);
    optimizer.zero_grad();
    ctx.backward(loss, {.weight = loader.slice_size()});
    optimizer.step();
    ctx.log("loss", loss, loader.slice_size());
    ctx.step();
  }
  if (ctx.is_main()) ddplaunch::export_weights(net, folder / "model.safetensors");
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
