// Reads token files, WebDataset shards or Arrow files through a loader. The benchmark times it, and
// a test compares what it prints with what Python has written.

#include <ddplaunch/arrow.h>
#include <ddplaunch/ddplaunch.h>
#include <ddplaunch/webdataset.h>
#include <fmt/ranges.h>

#include "examples/flags.h"
#include "tests/bench/figures.h"

namespace {

using Example = torch::data::Example<>;

struct Request {
  std::string format;
  std::vector<std::filesystem::path> files;
  std::vector<std::string> columns;
  std::vector<std::int64_t> lengths;
  std::int64_t sequence_length = 1024;
  ddplaunch::LoaderOptions options{.global_batch_size = 64};
  bool skip_damaged = false;
  bool prints = false;
  std::int64_t max_batches = -1;
  std::filesystem::path checkpoints;
};

std::vector<double> values_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

std::string as_json(const at::Tensor& tensor) {
  return fmt::format(R"({{"dtype": "{}", "shape": {}, "values": {}}})",
                     toString(tensor.scalar_type()), tensor.sizes().vec(), values_of(tensor));
}

std::string cell_as_json(const ddplaunch::ArrowRow& row, const std::string& column) {
  if (row.is_null(column)) return "null";
  try {
    return column.ends_with("text") ? fmt::format("{:?}", row.bytes(column))
                                    : as_json(row.tensor(column));
  } catch (const ddplaunch::PermanentFailure& error) {
    return fmt::format(R"({{"error": {:?}}})", error.what());
  }
}

// One line for each sample, without a loader.
void print_samples(const Request& request) {
  const auto as_lines = [](const auto& stream, const auto& describe) {
    return stream.map([describe](const auto& sample) {
      return fmt::format("{{{}}}", fmt::join(describe(sample), ", "));
    });
  };
  const auto cells = [&](const ddplaunch::ArrowRow& row) {
    std::vector<std::string> all;
    all.reserve(request.columns.size());
    for (const auto& name : request.columns) {
      all.push_back(fmt::format("{:?}: {}", name, cell_as_json(row, name)));
    }
    return all;
  };
  const auto files = [](const ddplaunch::WebDatasetSample& sample) {
    std::vector all{fmt::format(R"("__key__": {:?})", sample.key())};
    for (const auto& [name, bytes] : sample.files()) {
      all.push_back(fmt::format("{:?}: {}", name,
                                name.ends_with("npy") ? as_json(ddplaunch::decode_npy(bytes))
                                                      : fmt::format("{:?}", bytes)));
    }
    return all;
  };
  const auto lines = request.format == "tar"
                         ? as_lines(ddplaunch::webdataset_stream({}), files)
                         : as_lines(ddplaunch::arrow_stream({}, request.columns), cells);
  for (const auto& file : request.files) {
    const auto reader = lines.open(file);
    while (const auto line = reader->next()) fmt::print("{}\n", *line);
  }
}

ddplaunch::Loader<Example> make_loader(ddplaunch::Context& ctx, const Request& request) {
  if (request.format == "tokens") {
    return ctx.loader(ddplaunch::TokenDataset(request.files, request.sequence_length,
                                              {.skip_damaged = request.skip_damaged}),
                      request.options);
  }
  const auto from_tar = [](const ddplaunch::WebDatasetSample& sample) {
    return Example(ddplaunch::decode_npy(sample.at("npy")),
                   at::scalar_tensor(std::stol(sample.at("cls")), at::kLong));
  };
  const auto from_arrow = [](const ddplaunch::ArrowRow& row) {
    return Example(row.tensor("input_ids"), row.tensor("label"));
  };
  return ctx.loader(request.format == "tar"
                        ? ddplaunch::webdataset_stream(request.files, request.lengths).map(from_tar)
                        : ddplaunch::arrow_stream(request.files, request.columns).map(from_arrow),
                    request.options, {.skip_damaged = request.skip_damaged});
}

void print_batch(ddplaunch::Context& ctx, const Example& batch) {
  const auto data = at::cat(ctx.all_gather(batch.data.to(at::kLong)));
  const auto targets = at::cat(ctx.all_gather(batch.target));
  if (!ctx.is_main()) return;
  fmt::print(R"({{"data": {}, "target": {}}})"
             "\n",
             values_of(data), values_of(targets));
}

void read_one_epoch(ddplaunch::Context& ctx, const Request& request) {
  using Clock = std::chrono::steady_clock;
  const double mib_before = peak_mib();
  const Clock::time_point start = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  auto loader = make_loader(ctx, request);
  std::optional<ddplaunch::Checkpoints> checkpoints;
  if (!request.checkpoints.empty()) {
    checkpoints.emplace(ctx.checkpoints(request.checkpoints)).track("loader", loader).restore();
  }
  std::int64_t samples = 0;
  std::int64_t batches = 0;
  double first_seconds = 0;
  for (const Example& batch : loader) {
    if (batches == 0) first_seconds = seconds();
    samples += loader.slice_size();
    if (request.prints) print_batch(ctx, batch);
    if (++batches != request.max_batches) continue;
    if (checkpoints) checkpoints->save();
    break;
  }
  if (!ctx.is_main()) return;
  fmt::print(
      R"({{"samples": {}, "seconds": {}, "first_seconds": {}, "added_mib": {}, "skipped": {}}})"
      "\n",
      samples, seconds(), first_seconds, peak_mib() - mib_before, loader.skipped().shards);
}

int train(ddplaunch::Context& ctx) {
  Request request;
  bool prints_samples = false;
  CLI::App app("Reads data files for one epoch");
  app.add_option("format", request.format)->check(CLI::IsMember({"tokens", "tar", "arrow"}));
  app.add_option("files", request.files);
  app.add_option("--columns", request.columns);
  app.add_option("--lengths", request.lengths, "Of the tar files");
  app.add_option("--sequence-length", request.sequence_length);
  app.add_option("--batch", request.options.global_batch_size);
  app.add_option("--workers", request.options.workers);
  app.add_flag("--shuffle", request.options.shuffle);
  app.add_flag("--skip-damaged", request.skip_damaged);
  app.add_option("--batches", request.max_batches, "Stop after so many, and save");
  app.add_option("--checkpoints", request.checkpoints);
  app.add_flag("--print", request.prints, "Each global batch");
  app.add_flag("--print-samples", prints_samples, "Columns whose names end in text hold strings");
  if (const auto code = parse_flags(ctx, app)) return *code;
  prints_samples ? print_samples(request) : read_one_epoch(ctx, request);
  return 0;
}

}  // namespace

DDPLAUNCH_MAIN(train)
