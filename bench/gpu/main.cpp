// Checks and times the GPU path on a machine that has nothing but NVIDIA's toolkit; see ./run.

#include <chrono>
#include <cstdio>
#include <map>

#include "compute/check/plain_device.h"
#include "model/flops.h"
#include "model/initial_weights.h"
#include "runtime/hardware/examination.h"
#include "runtime/hardware/kernel_check.h"
#include "runtime/replica.h"

namespace zrun {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double target_tokens_per_second = 59'000;  // llmq's, for one H100.
constexpr int64_t warmup_steps = 2;

// Each can be set as --NAME=NUMBER.
using Settings = std::map<std::string, int64_t>;

Settings parse_settings(const std::vector<std::string>& words) {
  Settings settings{{"checks", 1}, {"gpus", 0},  {"micro-batches", 8}, {"recompute", 0},
                    {"rows", 16},  {"stage", 2}, {"steps", 10},        {"tiny", 0}};
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    const auto setting = word.starts_with("--") ? settings.find(word.substr(2, equals - 2)) : settings.end();
    const std::string digits = equals == std::string::npos ? "1" : word.substr(equals + 1);
    if (setting == settings.end() || digits.empty() || digits.size() > 6 ||
        digits.find_first_not_of("0123456789") != std::string::npos) {
      std::string known;
      for (const auto& [name, value] : settings) known += fmt::format(" --{}={}", name, value);
      throw InputError("cannot read the argument '{}'; the options are{}", word, known);
    }
    setting->second = std::stoll(digits);
  }
  if (settings["stage"] > 3 || settings["rows"] == 0 || settings["micro-batches"] == 0 ||
      settings["steps"] == 0) {
    throw InputError("--stage must be 0 to 3, and --rows, --micro-batches and --steps at least 1");
  }
  return settings;
}

struct Workload {
  const char* name;
  DecoderSpec spec;
  int64_t row_tokens;
};

Workload workload(bool tiny) {
  Workload qwen{
      "Qwen2.5-1.5B",
      {.vocabulary = 151'936,
       .width = 1536,
       .head_size = 128,
       .layers = std::vector(28, LayerSpec{.heads = 12, .kv_heads = 2, .mlp_width = 8960, .qkv_bias = true}),
       .rope = {.theta = 1e6},
       .norm_epsilon = 1e-6F,
       .tied_embedding = true,
       .initial_deviation = 0.02F},
      1024};
  if (!tiny) return qwen;
  qwen.spec.vocabulary = 256;
  qwen.spec.width = 64;
  qwen.spec.layers = {{.heads = 2, .kv_heads = 1, .mlp_width = 96, .qkv_bias = true}};
  return {"a tiny model", qwen.spec, 16};
}

double flops_per_token(const Workload& work) {
  return FlopCounter(work.spec, DecoderParameters(work.spec))
             .of_sample(work.row_tokens, work.row_tokens)
             .total() /
         static_cast<double>(work.row_tokens);
}

MicroBatch random_micro_batch(const Workload& work, int64_t rows, uint64_t key) {
  MicroBatch batch;
  std::vector<int32_t> tokens(work.row_tokens);
  uint32_t counter = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int32_t& token : tokens) {
      token = static_cast<int32_t>(random_bits(key, counter++).first % work.spec.vocabulary);
    }
    batch.add_sample(tokens, tokens);
  }
  return batch;
}

// Every step trains on the same random tokens, so the loss must fall. Returns whether it did.
bool time_training(const Settings& settings, Device& device, Communicator& ranks, const Notify& say) {
  const Workload work = workload(settings.at("tiny") != 0);
  const int64_t rows = settings.at("rows");
  const int64_t micro_batches = settings.at("micro-batches") * ranks.ranks();
  const int64_t steps = settings.at("steps");
  say(fmt::format("\nTraining {} in bf16, stage {}: {} of {} x {} tokens on each of {}", work.name,
                  settings.at("stage"), format_count(settings.at("micro-batches"), "round"), rows,
                  work.row_tokens, format_count(ranks.ranks(), "GPU")));
  if (check_fast_kernels({.index = ranks.rank()}, work.spec, DType::bf16, ranks, say) != FastKernels{}) {
    return false;
  }

  const DecoderParameters parameters(work.spec);
  Replica replica(work.spec, parameters,
                  {{static_cast<int>(settings.at("stage")), Reduction::ordered, DType::bf16, DType::bf16,
                    micro_batches, DeviceKind::cuda},
                   {DType::bf16, rows, work.row_tokens, settings.at("recompute") != 0, DeviceKind::cuda}},
                  device, ranks);
  Engine& engine = replica.engine;
  for (const StateSlice& slice : engine.held_slices()) {
    draw_initial_weights(engine.stream(), work.spec, parameters, 0, slice.parameter, slice.elements,
                         slice.weights);
  }
  engine.publish_weights();

  const auto targets = static_cast<double>(micro_batches * rows * (work.row_tokens - 1));
  const Pass pass{micro_batches, replica.decoder.training_order(), [&](Round& round) {
                    const MicroBatch batch =
                        random_micro_batch(work, rows, mix64(round.micro_batch().value_or(0)));
                    replica.decoder.train(round, batch, static_cast<float>(1 / targets));
                  }};
  std::vector<double> losses;
  Clock::time_point start;
  for (int64_t step = 1; step <= warmup_steps + steps; ++step) {
    if (step == warmup_steps + 1) {
      engine.finish();
      start = Clock::now();
    }
    const PassResult result = engine.accumulate_gradients(pass);
    engine.apply(AdamWSettings().by_parameter(*engine.sharding().layout, 1e-4), 1);
    losses.push_back(result.loss_sum() / targets);
  }
  engine.finish();

  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  const double rate =
      static_cast<double>(steps * settings.at("micro-batches") * rows * work.row_tokens) / seconds;
  say(fmt::format("  loss {:.4f} to {:.4f}; {} a GPU", losses.front(), losses.back(),
                  format_bytes(replica.arena.taken().total_bytes())));
  say(fmt::format(
      "  {:.0f} tokens/s a GPU, {:.1f} TFLOP/s; the goal for Qwen2.5-1.5B on an H100 is over {:.0f}", rate,
      rate * flops_per_token(work) / 1e12, target_tokens_per_second));
  return losses.back() < losses.front();
}

void print(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

bool run(const Settings& settings) {
  const GpuSurvey survey = survey_gpus();
  describe_gpus(survey, print);
  if (!survey.usable()) return false;
  const int64_t present = std::ssize(survey.gpus);
  const int64_t gpus = settings.at("gpus") > 0 ? std::min(settings.at("gpus"), present) : present;
  const Examination examination{"plain loops", check::make_plain_device,
                                settings.at("tiny") != 0 ? check::Scale::tiny : check::Scale::gpu, print};
  bool passed = false;
  on_each_gpu(static_cast<int>(gpus), [&](Device& device, Communicator& ranks) {
    const bool leads = ranks.rank() == 0;
    const bool correct = settings.at("checks") == 0 || examination.run(device, ranks);
    const bool learns =
        time_training(settings, device, ranks, leads ? print : [](const std::string& /*line*/) {});
    if (leads) passed = correct && learns;
  });
  print(passed ? "\nAll checks passed." : "\nSome checks FAILED.");
  return passed;
}

}  // namespace
}  // namespace zrun

int main(int argc, char** argv) {
  try {
    return zrun::run(zrun::parse_settings({argv + 1, argv + argc})) ? 0 : 1;
  } catch (const std::exception& exception) {
    const zrun::Error error = zrun::as_error(exception);
    std::fprintf(stderr, "error: %s\n", error.what());
    if (std::string_view(error.what()).starts_with("out of memory")) {
      std::fputs("This benchmark's options for that are --rows and --recompute=1.\n", stderr);
    }
    return static_cast<int>(error.status());
  }
}
