#include "checkpoint/deepspeed/state_files.h"

#include <set>

#include "checkpoint/deepspeed/partition.h"
#include "checkpoint/deepspeed/step_folder.h"

namespace zrun::deepspeed {
namespace {

using Kind = PickleValue::Kind;
using Names = std::map<std::string_view, const PickleValue*>;

constexpr size_t max_name_bytes = 1024;
constexpr size_t max_parameters = 100'000;
// An export multiplies the step by the batch size, so a size that would pass this counts as unknown.
constexpr int64_t max_samples = int64_t{1} << 53;

// Names reach messages, safetensors headers and the manifest as they are.
std::string_view name_in(const TorchReader& file, const PickleValue& key) {
  if (key.kind != Kind::text || key.text.empty() || key.text.size() > max_name_bytes ||
      printable_line(key.text) != key.text) {
    file.reject_value("the name of a tensor");
  }
  return key.text;
}

Names by_name(const TorchReader& file, const PickleValue& dict) {
  Names names;
  for (const auto& [key, value] : dict.entries()) names[name_in(file, key)] = &value;
  return names;
}

void require_plain_data_parallelism(const TorchReader& file) {
  const PickleValue& root = file.root();
  const PickleValue& degrees = root["checkpoint_parallel_dimensions"];
  if (root["mp_world_size"].integer > 1 || degrees["tp_degree"].integer > 1 ||
      degrees["pp_degree"].integer > 1) {
    refuse_kind(file.path(), "is from a run with tensor or pipeline parallelism");
  }
  if (root["num_experts"].kind != Kind::none) {
    refuse_kind(file.path(), "is from a run with expert parallelism");
  }
  // LAMB keeps the same moments as Adam, so only its name tells.
  const std::string optimizer = to_lower_ascii(root["ds_config"]["optimizer"]["type"].text);
  if (!optimizer.empty() && optimizer.find("adam") == std::string::npos) {
    refuse_kind(file.path(), fmt::format("is from a run with the optimizer {}", in_quotes(optimizer)));
  }
}

// The saved configuration is the user's, who may have given any two of the three sizes.
int64_t global_batch_size(const PickleValue& root, int64_t step, int ranks) {
  const auto size = [&](std::string_view key) {
    const int64_t value = root["ds_config"][key].integer;
    return value > 0 && value < 16 * mebi ? value : 0;
  };
  if (const int64_t whole = size("train_batch_size"); whole > 0) return whole;
  const int64_t each_rank = size("train_micro_batch_size_per_gpu") * size("gradient_accumulation_steps");
  if (each_rank > 0 && each_rank < gibi) return each_rank * ranks;
  const int64_t samples = root["global_samples"].integer;
  return step > 0 && samples > 0 && samples % step == 0 ? samples / step : 0;
}

class ParameterList {
 public:
  ParameterList(const TorchReader& file, ModelStates& states) : file_(file), states_(states) {}

  // The order of `param_shapes` is the layout, also where round_robin_gradients has permuted it.
  void add_trained() {
    const PickleValue& groups = file_.root()["param_shapes"];
    if (groups.size() == 0 || std::cmp_greater(groups.size(), max_parameters)) {
      file_.reject_value("param_shapes");
    }
    for (const PickleValue* shapes : groups.items) {
      std::vector<size_t>& group = states_.groups.emplace_back();
      for (const auto& [key, shape] : shapes->entries()) {
        group.push_back(states_.parameters.size());
        add(name_in(file_, key), file_.shape(shape, "param_shapes")).group = states_.groups.size() - 1;
      }
    }
  }

  void add_frozen_pieces(int ranks) {
    const Names pieces = by_name(file_, file_.root()["frozen_param_fragments"]);
    for (const auto& [key, shape] : file_.root()["frozen_param_shapes"].entries()) {
      Parameter& parameter = add(name_in(file_, key), file_.shape(shape, "frozen_param_shapes"));
      const auto found = pieces.find(key.text);
      const auto piece = found == pieces.end() ? std::nullopt : file_.tensor(*found->second);
      if (!piece || piece->elements != piece_of_tensor(parameter.info.elements(), ranks)) {
        file_.reject_value("this rank's piece of the frozen " + parameter.info.name);
      }
      parameter.stored = piece->values;
    }
  }

  // Stage 1 does not list frozen tensors: they are what is left of the module.
  void add_whole_tensors() {
    Names others = by_name(file_, file_.root()["shared_params"]);
    for (const PickleValue* buffer : file_.root()["buffer_names"].items) {
      others[name_in(file_, *buffer)] = buffer;
    }
    std::set<int64_t> offsets;
    for (const auto& [key, value] : file_.root()["module"].entries()) {
      const std::string_view name = name_in(file_, key);
      const auto known = indices_.find(name);
      if (known == indices_.end() && others.contains(name)) continue;
      const std::optional<TorchTensor> tensor = file_.tensor(value);
      if (!tensor) continue;
      // Older releases have no shared_params, but an alias also shows in its place.
      const bool is_alias = tensor->elements > 0 && !offsets.insert(tensor->values.offset).second;
      if (known == indices_.end() && is_alias) continue;
      Parameter& parameter =
          known == indices_.end() ? add(name, tensor->shape) : states_.parameters[known->second];
      if (parameter.info.shape == tensor->shape) parameter.stored = tensor->values;
    }
  }

  void sort_as_in_module() {
    const size_t count = states_.parameters.size();
    std::vector<Parameter> sorted;
    std::vector<size_t> places(count, count);
    const auto place = [&](size_t index) {
      if (places[index] < count) return;
      places[index] = sorted.size();
      sorted.push_back(std::move(states_.parameters[index]));
    };
    for (const auto& [key, value] : file_.root()["module"].entries()) {
      if (const auto known = indices_.find(key.text); known != indices_.end()) place(known->second);
    }
    for (size_t index = 0; index < count; ++index) place(index);
    for (std::vector<size_t>& group : states_.groups) {
      for (size_t& index : group) index = places[index];
    }
    states_.parameters = std::move(sorted);
  }

 private:
  Parameter& add(std::string_view name, Shape shape) {
    if (indices_.size() == max_parameters) {
      refuse_kind(file_.path(), fmt::format("has more than {} tensors", format_count(max_parameters)));
    }
    if (!indices_.emplace(name, states_.parameters.size()).second) {
      reject(file_.path(), fmt::format("lists {} twice", name));
    }
    return states_.parameters.emplace_back(Parameter{.info = {std::string(name), std::move(shape)}});
  }

  const TorchReader& file_;
  ModelStates& states_;
  std::map<std::string_view, size_t> indices_;
};

}  // namespace

ModelStates read_model_states(const TorchReader& file, int stage, int ranks) {
  require_plain_data_parallelism(file);
  const PickleValue& root = file.root();
  ModelStates states{.step = file.count(root["global_steps"], "global_steps"),
                     .skipped_steps = file.count(root["skipped_steps"], "skipped_steps"),
                     .version = shorten_to(printable_line(root["ds_version"].text.substr(0, kibi)), 60)};
  if (states.version.empty()) states.version = "unknown";
  const int64_t batch_size = global_batch_size(root, states.step, ranks);
  states.global_batch_size = batch_size <= max_samples / std::max<int64_t>(states.step, 1) ? batch_size : 0;

  ParameterList list(file, states);
  list.add_trained();
  if (stage == 3) {
    list.add_frozen_pieces(ranks);
  } else {
    list.add_whole_tensors();
  }
  list.sort_as_in_module();
  return states;
}

}  // namespace zrun::deepspeed
