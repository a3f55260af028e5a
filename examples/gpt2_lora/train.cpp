// Fine-tunes GPT-2 with LoRA, and writes an adapter that peft loads. prepare.py fetches the model
// and makes the tokens.

#include <ddplaunch/ddplaunch.h>
#include <torch/torch.h>

#include <boost/json/parse.hpp>
#include <fstream>

#include "../flags.h"
#include "gpt2.h"

namespace {

using std::filesystem::path;

struct Flags {
  path model;
  std::vector<path> tokens;
  path out = "runs/gpt2_lora";
  std::string prefix;
  LoraConfig lora;
  std::int64_t epochs = 1;
  std::int64_t batch = 8;
  std::int64_t length = 128;
  double learning_rate = 1e-3;
  bool shard = false;
};

void declare(CLI::App& app, Flags& flags) {
  const CLI::Range positive(1, 1'000'000'000, "POSITIVE");
  app.add_option("model", flags.model, "Has config.json and model.safetensors")->required();
  app.add_option("tokens", flags.tokens, "Token files")->required();
  app.option_defaults()->always_capture_default();
  app.add_option("--out", flags.out, "For the checkpoints and the adapter");
  app.add_option("--prefix", flags.prefix, "Of the model's keys, such as transformer.");
  app.add_option("--rank", flags.lora.rank, "Of the adapters")->check(positive);
  app.add_option("--alpha", flags.lora.alpha, "Their scale, times their rank")->check(positive);
  app.add_option("--epochs", flags.epochs, "Passes over the tokens")->check(positive);
  app.add_option("--batch", flags.batch, "Sequences a step, over all ranks")->check(positive);
  app.add_option("--length", flags.length, "Tokens a sequence")->check(positive);
  app.add_option("--lr", flags.learning_rate, "Peak learning rate")->check(CLI::PositiveNumber);
  app.add_flag("--shard", flags.shard, "Divide the blocks' weights among the ranks");
}

Gpt2Config read_config(const path& file) try {
  std::ifstream stream(file);
  if (!stream) throw std::runtime_error("it cannot be opened");
  const boost::json::object fields = boost::json::parse(stream).as_object();
  const boost::json::object assumed{{"activation_function", "gelu_new"},
                                    {"scale_attn_weights", true},
                                    {"scale_attn_by_inverse_layer_idx", false},
                                    {"tie_word_embeddings", true}};
  for (const auto& [name, value] : assumed) {
    if (!fields.contains(name) || fields.at(name) == value) continue;
    throw std::runtime_error("it has another " + std::string(name));
  }
  const auto size = [&](const char* name) { return fields.at(name).as_int64(); };
  const auto real = [&](const char* name) { return fields.at(name).to_number<double>(); };
  return {.vocab_size = size("vocab_size"),
          .n_positions = size("n_positions"),
          .n_embd = size("n_embd"),
          .n_head = size("n_head"),
          .n_layer = size("n_layer"),
          .layer_norm_epsilon = real("layer_norm_epsilon"),
          .embd_pdrop = real("embd_pdrop"),
          .attn_pdrop = real("attn_pdrop"),
          .resid_pdrop = real("resid_pdrop")};
} catch (const std::exception& error) {
  throw ddplaunch::PermanentFailure(file.string() + " is no configuration of GPT-2: " +
                                    error.what() + ". Give the folder that prepare.py has filled.");
}

bool is_adapter(const std::string& name) { return name.find(".lora_") != std::string::npos; }

void load_and_freeze_base(const Gpt2& gpt2, const Flags& flags) {
  // The file has no adapters, and it has attention masks that this model does not need.
  const auto report =
      ddplaunch::load_weights(gpt2, flags.model, {.strict = false, .prefix = flags.prefix});
  for (const std::string& name : report.missing) {
    if (is_adapter(name)) continue;
    throw ddplaunch::PermanentFailure(flags.model.string() + " lacks the weight '" + name +
                                      "', which its config.json implies. Download both again.");
  }
  for (const auto& parameter : gpt2->named_parameters()) {
    parameter->requires_grad_(is_adapter(parameter.key()));
  }
}

void write_adapter(ddplaunch::Context& ctx, const Gpt2& gpt2, const Flags& flags) {
  const auto key_in_peft = [](const std::string& name) -> std::optional<std::string> {
    if (!is_adapter(name)) return std::nullopt;
    return "base_model.model.transformer." + name;
  };
  ddplaunch::export_weights(gpt2, flags.out / "adapter_model.safetensors", {}, key_in_peft);
  if (!ctx.is_main()) return;
  std::ofstream file(flags.out / "adapter_config.json");
  file << boost::json::object{{"peft_type", "LORA"},
                              {"task_type", "CAUSAL_LM"},
                              {"base_model_name_or_path", absolute(flags.model).string()},
                              {"target_modules", boost::json::array{"c_attn"}},
                              {"fan_in_fan_out", true},
                              {"r", flags.lora.rank},
                              {"lora_alpha", flags.lora.alpha}};
  if (!(file << '\n').flush()) throw std::runtime_error("cannot write adapter_config.json.");
}

// For compare_with_peft.py. Every rank runs the model, as a sharded block needs them all.
void write_logits(ddplaunch::Context& ctx, Gpt2& gpt2, const torch::Tensor& tokens,
                  const path& file) {
  const torch::NoGradGuard no_grad;
  gpt2->eval();
  torch::nn::Module sample;
  sample.register_buffer("tokens", tokens);
  sample.register_buffer("logits", gpt2(tokens.to(ctx.device())));
  if (ctx.is_main()) ddplaunch::export_weights(sample, file);
}

int train(ddplaunch::Context& ctx) {
  Flags flags;
  CLI::App app("Fine-tunes GPT-2 with LoRA.", "gpt2_lora.so");
  declare(app, flags);
  if (const auto code = parse_flags(ctx, app)) return *code;
  const Gpt2Config config = read_config(flags.model / "config.json");
  if (flags.length > config.n_positions) {
    throw ddplaunch::PermanentFailure("the model has " + std::to_string(config.n_positions) +
                                      " positions. Lower --length to that.");
  }

  ctx.seed(0);
  ddplaunch::TokenDataset tokens(flags.tokens, flags.length);
  auto loader = ctx.loader(
      tokens, {.global_batch_size = flags.batch, .shuffle = true, .dummy_batches = true});
  Gpt2 gpt2(ctx, config, flags.lora, flags.shard);
  load_and_freeze_base(gpt2, flags);
  ctx.replicate(gpt2);

  ddplaunch::AdamW optimizer(gpt2->parameters(), torch::optim::AdamWOptions(flags.learning_rate));
  const std::int64_t steps = flags.epochs * loader.size();
  ddplaunch::WarmupLR scheduler(optimizer, {.warmup_steps = steps / 10, .total_steps = steps});
  auto checkpoints = ctx.checkpoints(flags.out, {.every_steps = 50, .trained_only = true});
  checkpoints.track("model", gpt2).track("optimizer", optimizer);
  checkpoints.track("scheduler", scheduler).track("loader", loader).restore();

  ctx.expect_steps(steps);
  for ([[maybe_unused]] const auto epoch : loader.epochs(flags.epochs)) {
    for (const auto& batch : loader) {
      optimizer.zero_grad();
      const auto loss =
          torch::cross_entropy_loss(gpt2(batch.data).flatten(0, 1), batch.target.flatten());
      ctx.backward(loss, {.weight = loader.slice_size()});
      ctx.clip_and_step(optimizer, 1.0);
      scheduler.step();
      ctx.log("loss", loss, loader.slice_size());
      ctx.step();
    }
  }
  checkpoints.save();
  write_adapter(ctx, gpt2, flags);
  write_logits(ctx, gpt2, tokens.get(0).data.slice(0, 0, 32).unsqueeze(0),
               flags.out / "logits.safetensors");
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
