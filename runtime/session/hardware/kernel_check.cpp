#include "runtime/session/hardware/kernel_check.h"

#include "comm/every_rank.h"
#include "core/stopwatch.h"

namespace zrun {
namespace {

std::vector<check::Case> flash_cases(const DecoderSpec& spec, DType type) {
  std::vector<check::Case> cases;
  if (!has_flash_attention(type, spec.head_size)) return cases;
  std::set<bool> windowed;
  for (const LayerSpec& layer : spec.layers) {
    if (layer.attention != Sublayer::whole || !windowed.insert(layer.window > 0).second) continue;
    std::ranges::move(check::attention_cases(type, layer.heads, layer.kv_heads, spec.head_size, layer.window),
                      std::back_inserter(cases));
  }
  return cases;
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

FastKernels check_fast_kernels(GpuOptions options, const DecoderSpec& spec, DType type, JobControl& job,
                               const Notify& notify) {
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
  const FastKernels passed{.matmul = passes("cuBLASLt", check::matmul_cases(type, options.tf32)),
                           .attention = passes("flash attention", flash_cases(spec, type))};
  if (passed == FastKernels{}) {
    notify(
        fmt::format("kernels  match their references ({:.2f} s){}", watch.seconds(),
                    has_flash_attention(type, spec.head_size)
                        ? ""
                        : "; attention is slow, because only bf16 heads of 64 or 128 use the tensor cores"));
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
  const int64_t tokens = options.samples * options.longest_sample;
  const DType type = options.type;
  std::set<check::LinearShape> shapes{{head_chunk_rows(spec, options.device, tokens), spec.width,
                                       spec.vocabulary, type, DType::f32, !parameters.base}};
  const auto add_layers = [&](const ModelLayout& layout, bool trained) {
    for (const Parameter& parameter : layout.parameters()) {
      const Shape& shape = parameter.info.shape;
      if (shape.size() != 2 || layout.units()[parameter.unit].kind != UnitKind::layer) continue;
      const bool is_lora_a = trained && spec.lora && shape[0] == spec.lora->rank;
      shapes.insert({tokens, shape[1], shape[0], type, is_lora_a ? DType::f32 : type, trained});
    }
  };
  add_layers(parameters.layout, true);
  if (parameters.base) add_layers(*parameters.base, false);
  return shapes;
}

}  // namespace zrun
