#include "runtime/api/arguments.h"

#include <fmt/ranges.h>

#include <set>

#include "comm/every_rank.h"
#include "core/hash.h"
#include "core/random.h"
#include "runtime/session/hardware/hardware.h"

namespace zrun {
namespace {

// Now, because a name that no file can hold would otherwise fail the first save, hours later.
void require_storable(const NamedShape& tensor) {
  if (tensor.name.empty() || tensor.name == "__metadata__" || find_invalid_utf8(tensor.name)) {
    throw InputError("a checkpoint cannot hold a tensor named {}; give it another name, in UTF-8",
                     in_quotes(tensor.name));
  }
  double elements = 1;
  for (const int64_t size : tensor.shape) elements *= static_cast<double>(std::max<int64_t>(size, 0));
  if (elements < 1 || elements > static_cast<double>(max_tensor_elements)) {
    throw InputError("{} has the shape {}, and a tensor has from 1 to {} elements", in_quotes(tensor.name),
                     tensor.shape, format_count(max_tensor_elements));
  }
}

DType state_type_for(StatePrecision precision) {
  if (precision == StatePrecision::int8) return DType::int8;
  return precision == StatePrecision::bf16 ? DType::bf16 : DType::f32;
}

void require_options(const OptimizerOptions& options) {
  constexpr int most_threads = 1024;
  if (options.stage < 0 || options.stage > 3) {
    throw InputError("stage is 0, 1, 2 or 3, not {}", options.stage);
  }
  if (options.threads && (*options.threads < 1 || *options.threads > most_threads)) {
    throw InputError("threads is from 1 to {}, not {}", most_threads, *options.threads);
  }
  for (const auto& [name, value] : options.run_settings) {
    if (!find_invalid_utf8(name) && !find_invalid_utf8(value)) continue;
    throw InputError("the run setting {} is not UTF-8; give a binary digest in hex", in_quotes(name));
  }
  if (options.gpu && (*options.gpu < 0 || options.device == DeviceChoice::cpu)) {
    throw InputError("gpu is {}; it takes CUDA's index of a GPU, and needs a device other than cpu",
                     *options.gpu);
  }
}

void require_within(std::string_view name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  throw InputError("{} is from {} to {}, not {}", name, least, format_count(most), value);
}

void require_known_tokens(const detail::ModelState& model, const Tokens& tokens, std::string_view owner) {
  const int64_t vocabulary = model.shared().model->spec.vocabulary;
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    throw InputError("{} holds the token {}, but the model's go from 0 to {}; use its tokenizer", owner,
                     token, vocabulary - 1);
  }
}

void require_prompt(const detail::ModelState& model, const Tokens& prompt, size_t index) {
  if (prompt.empty()) {
    throw InputError("prompt {} is empty, and a response needs a token before it; start it with a BOS",
                     index);
  }
  require_known_tokens(model, prompt, fmt::format("prompt {}", index));
}

}  // namespace

ModelLayout layout_for(const std::vector<UnitShapes>& units) {
  ModelLayout layout;
  std::set<std::string_view> names;
  for (const UnitShapes& unit : units) {
    layout.add_unit(UnitKind::layer);
    for (const NamedShape& tensor : unit) {
      require_storable(tensor);
      if (!names.insert(tensor.name).second) {
        throw InputError("two tensors are named {}; register a shared one once, and add up its gradients",
                         in_quotes(tensor.name));
      }
      layout.add_parameter(tensor.name, tensor.shape);
    }
  }
  if (names.empty()) throw InputError("the optimizer has no tensor to train");
  return layout;
}

std::optional<int> gpu_for(const OptimizerOptions& options, detail::JobState& job) {
  JobControl& control = *job.control;
  on_every_rank(control, [&] { require_options(options); });
  if (options.gpu) return options.gpu;
  if (options.device == DeviceChoice::automatic) return choose_gpu(std::nullopt, control, job.notify);
  return choose_gpu(options.device == DeviceChoice::cuda ? DeviceKind::cuda : DeviceKind::cpu, control,
                    job.notify);
}

EngineOptions engine_options_for(const OptimizerOptions& options, std::optional<int> gpu) {
  return {.stage = options.stage,
          .weight_type = type_for(options.weights),
          .state_type = state_type_for(options.state),
          .device = gpu ? DeviceKind::cuda : DeviceKind::cpu,
          .offloads_state = options.offload_state,
          .seed = options.seed};
}

void require_same_model(const ModelLayout& layout, const EngineOptions& options, std::string description,
                        JobControl& control) {
  description += fmt::format(" {} {} {} {} {}", options.stage, type_name(options.weight_type),
                             type_name(options.state_type), static_cast<int>(options.device), options.seed);
  for (const Parameter& parameter : layout.parameters()) {
    description += fmt::format("\n{} {} {}", parameter.unit, parameter.info.shape, parameter.info.name);
  }
  const std::optional<int> other = first_to_differ(control, sha256(description));
  if (!other) return;
  throw SharedError(ExitStatus::bad_input,
                    "rank {} has other tensors or options than rank 0; give all ranks the same", *other);
}

void require_unit(const ModelLayout& layout, int unit) {
  if (unit >= 0 && unit < layout.unit_count()) return;
  throw InputError("there is no unit {}; they count from 0 to {}", unit, layout.unit_count() - 1);
}

std::vector<Tensor> tensors_for(const ModelLayout& layout, int unit, std::span<const Values> values) {
  const Range members = layout.units()[unit].parameters;
  if (std::ssize(values) != members.size()) {
    throw InputError("unit {} has {}, but was given values for {}", unit,
                     format_count(members.size(), "tensor"), values.size());
  }
  std::vector<Tensor> tensors;
  for (const Values& given : values) {
    const TensorInfo& info = layout.parameters()[members.begin + std::ssize(tensors)].info;
    if (given.data != nullptr && given.count != info.elements()) {
      throw InputError("{} has {}, but was given {}", in_quotes(info.name),
                       format_count(info.elements(), "element"), format_count(given.count));
    }
    tensors.push_back(Tensor::vector(const_cast<void*>(given.data), type_for(given.type), given.count));
  }
  return tensors;
}

void require_settings(const ModelLayout& layout, std::span<const AdamW> settings, double max_gradient_norm) {
  if (settings.size() != layout.parameters().size()) {
    throw InputError("a step takes settings for each of the {}, not {}",
                     format_count(std::ssize(layout.parameters()), "tensor"), settings.size());
  }
  if (std::isnan(max_gradient_norm) || max_gradient_norm <= 0) {
    throw InputError("the largest gradient norm must be above 0, not {}; leave it out for no clipping",
                     max_gradient_norm);
  }
  for (size_t index = 0; index < settings.size(); ++index) {
    const auto require = [&](const char* name, double value, double limit) {
      if (value >= 0 && value < limit) return;
      throw InputError("{} of {} is {}, and must be at least 0 and below {}", name,
                       in_quotes(layout.parameters()[index].info.name), value, limit);
    };
    constexpr double no_limit = std::numeric_limits<double>::infinity();
    require("the learning rate", settings[index].learning_rate, no_limit);
    require("beta1", settings[index].beta1, 1);
    require("beta2", settings[index].beta2, 1);
    require("epsilon", settings[index].epsilon, no_limit);
    require("the weight decay", settings[index].weight_decay, no_limit);
  }
}

void require_model_options(const ModelOptions& options) {
  constexpr int64_t most_tokens = gibi;  // Rows are counted in 32 bits.
  require_within("sequence_len", options.sequence_len, 2, 16 * mebi);
  require_within("micro_batch_size", options.micro_batch_size, 1, most_tokens / options.sequence_len);
  require_within("sampling_batch_size", options.sampling_batch_size, 0, most_tokens / options.sequence_len);
  if (!options.lora) return;
  require_within("the LoRA rank", options.lora->rank, 1, 4096);
  if (!std::isfinite(options.lora->alpha) || options.lora->alpha <= 0) {
    throw InputError("the LoRA alpha must be finite and above 0, not {}", options.lora->alpha);
  }
  if (options.reinit_weights) {
    throw InputError(
        "an adapter is saved without its base, so LoRA needs the base's weights; unset reinit_weights");
  }
}

void require_sequences(const detail::ModelState& model, const std::vector<Sequence>& sequences) {
  for (size_t index = 0; index < sequences.size(); ++index) {
    const auto& [prompt, response] = sequences[index];
    require_prompt(model, prompt, index);
    require_known_tokens(model, response, fmt::format("response {}", index));
    const int64_t length = std::ssize(prompt) + std::ssize(response);
    if (length <= model.options.sequence_len) continue;
    throw InputError("sequence {} has {}, and sequence_len is {}; shorten it, or raise that", index,
                     format_count(length, "token"), format_count(model.options.sequence_len));
  }
}

void require_token_weights(const std::vector<Sequence>& sequences, const TokenValues& weights) {
  if (weights.size() != sequences.size()) {
    throw InputError("backward has {}, but weights for {}", format_count(std::ssize(sequences), "sequence"),
                     weights.size());
  }
  for (size_t index = 0; index < weights.size(); ++index) {
    const std::vector<float>& own = weights[index];
    if (own.size() != sequences[index].response.size()) {
      throw InputError("response {} has {}, but {}; give one for each, and none for the prompt", index,
                       format_count(std::ssize(sequences[index].response), "token"),
                       format_count(std::ssize(own), "weight"));
    }
    const auto bad = std::ranges::find_if(own, [](float weight) { return !std::isfinite(weight); });
    if (bad == own.end()) continue;
    throw InputError("weight {} of response {} is {}, and must be finite", bad - own.begin(), index, *bad);
  }
}

void require_sampling(const detail::ModelState& model, const std::vector<Tokens>& prompts,
                      const SampleOptions& options) {
  const int64_t longest = model.options.sequence_len;
  if (model.options.sampling_batch_size == 0) {
    throw InputError("this model has no KV cache to sample with; set sampling_batch_size above 0");
  }
  if (options.max_new_tokens < 1) {
    throw InputError("max_new_tokens must be at least 1, not {}", options.max_new_tokens);
  }
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    throw InputError("temperature must be finite and at least 0, not {}", options.temperature);
  }
  if (options.top_k < 0) throw InputError("top_k is a number of tokens, or 0 for all; not {}", options.top_k);
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1) {
    throw InputError("top_p must be above 0 and at most 1, not {}", options.top_p);
  }
  if (options.stop_tokens) require_known_tokens(model, *options.stop_tokens, "stop_tokens");
  for (size_t index = 0; index < prompts.size(); ++index) {
    require_prompt(model, prompts[index], index);
    if (options.max_new_tokens <= longest - std::ssize(prompts[index])) continue;
    throw InputError(
        "prompt {} has {} and max_new_tokens is {}, but sequence_len is {}; lower either, or raise that",
        index, format_count(std::ssize(prompts[index]), "token"), format_count(options.max_new_tokens),
        format_count(longest));
  }
}

}  // namespace zrun
