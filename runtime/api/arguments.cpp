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
  require_unit(layout, unit);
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

}  // namespace zrun
