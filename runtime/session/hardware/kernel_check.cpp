#include "runtime/session/hardware/kernel_check.h"

#include "comm/every_rank.h"
#include "core/stopwatch.h"

namespace zrun {
namespace {

using MakeCases = decltype(&check::attention_cases);

// For each kind of layer that the tensor cores serve.
std::vector<check::Case> flash_cases(const DecoderSpec& spec, DType type, MakeCases make_cases) {
  std::vector<check::Case> cases;
  std::set<std::pair<int64_t, bool>> seen;
  spec.for_each_body<AttentionSpec>([&](const AttentionSpec& layer) {
    if (!has_flash_attention(type, layer.head_size)) return;
    if (!seen.emplace(layer.head_size, layer.window > 0).second) return;
    std::ranges::move(make_cases(type, layer.heads, layer.kv_heads, layer.head_size, layer.window),
                      std::back_inserter(cases));
  });
  return cases;
}

bool all_attention_is_flash(const DecoderSpec& spec, DType type) {
  bool all = true;
  spec.for_each_body<AttentionSpec>(
      [&](const auto& layer) { all &= has_flash_attention(type, layer.head_size); });
  return all;
}

}  // namespace

std::string first_mismatch(const std::vector<check::Case>& cases, check::Bench& tested,
                           check::Bench& reference) {
  for (const check::Case& next : cases) {
    const check::Outcome outcome = check::compare(next, tested, reference);
    if (outcome.passed()) continue;
    return fmt::format("{}: {} is off by {:.2g}, and {:.2g} is allowed", next.details, outcome.output,
                       outcome.error, outcome.tolerance);
  }
  return {};
}

FastKernels check_fast_kernels(GpuOptions options, const DecoderSpec& spec, DType type, bool samples,
                               JobControl& job, const Notify& notify) {
  const Stopwatch watch;
  std::optional<check::Bench> fast;
  std::optional<check::Bench> plain;
  on_every_rank(job, [&] {
    options.notify = {};
    fast.emplace(make_cuda_device(options));
    plain.emplace(make_reference_gpu(options));
  });

  const auto passes = [&](std::string_view kernel, const std::vector<check::Case>& cases) {
    const std::string own = make_on_every_rank(job, [&] { return first_mismatch(cases, *fast, *plain); });
    const std::string mismatch = first_reported_problem(job, own);
    if (mismatch.empty()) return true;
    notify(
        warning("{} differs from its reference ({}), so this run uses the reference, which is far slower; "
                "run 'zrun doctor' for details",
                kernel, mismatch));
    return false;
  };
  FastKernels passed{.matmul = passes("cuBLASLt", check::matmul_cases(type, options.tf32)),
                     .attention = passes("flash attention", flash_cases(spec, type, check::attention_cases))};
  // Split-KV is built from flash attention's parts, so the two are turned off together.
  if (samples && passed.attention) {
    passed.attention = passes("split-KV attention", flash_cases(spec, type, check::cached_attention_cases));
  }
  if (passed == FastKernels{}) {
    constexpr std::string_view slow =
        "; attention is slow, because the tensor cores take only bf16 heads whose size is a multiple of 8 "
        "from 32 to 256";
    notify(fmt::format("kernels  match their references ({:.2f} s){}", watch.seconds(),
                       all_attention_is_flash(spec, type) ? "" : slow));
  }
  if (spec.vocabulary % 8 != 0) {
    notify(note("a vocab_size of {} keeps cuBLASLt from its fastest kernels; pad it to a multiple of 8",
                spec.vocabulary));
  }
  return passed;
}

std::unique_ptr<Device> make_reference_gpu(GpuOptions options) {
  options.fast = {.matmul = false, .attention = false};
  return make_cuda_device(options);
}

std::set<check::LinearShape> linear_shapes(const DecoderSpec& spec, const DecoderParameters& parameters,
                                           const DecoderOptions& options) {
  const DType type = options.type;
  std::set<check::LinearShape> shapes;
  const auto add = [&](const LinearGroup& group, int64_t rows, DType out_type) {
    const std::optional<AdapterGroup>& adapters = group.adapters();
    const bool is_in_layer = &group != &parameters.head_group();
    const auto insert = [&](check::LinearShape shape) {
      shape.tokens = rows;
      shape.type = type;
      shape.is_in_layer = is_in_layer;
      shapes.insert(shape);
    };
    for (const LinearGroup::Run& run : group.runs()) {
      insert({.in_features = group.in_features(),
              .out_features = run.outputs.size(),
              .out_type = out_type,
              .trained = !run.weight.first.frozen,
              .has_bias = run.bias.has_value(),
              .adds = adapters.has_value(),
              .out_stride = group.out_features()});
    }
    if (!adapters) return;
    for (const AdapterGroup::Member& member : adapters->members()) {
      const auto scale = static_cast<float>(member.adapter.scale);
      // Dropout keeps the A matrices apart.
      const int64_t ranks = member.adapter.dropout > 0 ? member.ranks.size() : adapters->ranks();
      insert({.in_features = group.in_features(),
              .out_features = ranks,
              .out_type = type,
              .alpha = scale,
              .out_stride = adapters->ranks()});
      insert({.in_features = member.ranks.size(),
              .out_features = member.outputs.size(),
              .out_type = out_type,
              .alpha = scale,
              .in_stride = adapters->ranks(),
              .out_stride = group.out_features()});
    }
  };
  const int64_t head_rows = head_chunk_rows(spec, options.device, options.tokens());
  add(parameters.head_group(), head_rows, options.logits_type());
  if (options.logits_type() != DType::f32) {
    shapes.insert({ceil_div(head_rows, 2), spec.hidden_size, spec.vocabulary, type, DType::f32, false});
  }
  for (const DecoderLayer& layer : parameters.layers) {
    for (const BlockLinears& linears : layer.linears) add(linears.group, options.tile_rows(), type);
  }
  return shapes;
}

}  // namespace zrun
