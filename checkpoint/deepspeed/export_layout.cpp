#include "checkpoint/deepspeed/export.h"

#include <charconv>

#include "checkpoint/deepspeed/partition.h"
#include "checkpoint/deepspeed/step_folder.h"
#include "core/text.h"

namespace zrun::deepspeed {
namespace {

constexpr std::string_view layer_prefix = "model.layers.";

// In the order in which transformers' decoders create them.
constexpr auto modules = std::to_array<std::string_view>(
    {"model.embed_tokens", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
     "self_attn.q_norm", "self_attn.k_norm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj",
     "input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm", "model.norm", "lm_head"});

// Sorts by layer, then module, then the weight before the bias.
std::tuple<int64_t, int64_t, bool> place_in_decoder(std::string_view name) {
  int64_t layer = name.starts_with(modules[0]) ? -1 : INT64_MAX;
  if (name.starts_with(layer_prefix)) {
    name.remove_prefix(layer_prefix.size());
    std::from_chars(name.data(), name.data() + name.size(), layer);
    name.remove_prefix(name.find('.') + 1);
  }
  const std::string_view module = name.substr(0, name.rfind('.'));
  return {layer, std::ranges::find(modules, module) - modules.begin(), name.ends_with(".bias")};
}

std::vector<const proto::TensorRecord*> in_module_order(const proto::Manifest& manifest) {
  std::vector<const proto::TensorRecord*> records;
  records.reserve(manifest.tensors_size());
  for (const proto::TensorRecord& record : manifest.tensors()) records.push_back(&record);
  // DeepSpeed's own checkpoints, which may be of any model, have that order already.
  if (manifest.run().deepspeed_version().empty()) {
    std::ranges::stable_sort(records, {},
                             [](const auto* record) { return place_in_decoder(record->name()); });
  }
  return records;
}

void add_group(ExportLayout& layout, const std::vector<TensorInfo>& tensors, bool decays,
               const ExportOptions& options) {
  if (tensors.empty()) return;
  ParameterGroup& group = layout.parameter_groups.emplace_back(ParameterGroup{.decays = decays});
  for (const TensorInfo& tensor : tensors) {
    if (group.flat_groups.empty() ||
        (options.stage == 3 && layout.flat_groups.back().share >= options.sub_group_size)) {
      group.flat_groups.push_back(std::ssize(layout.flat_groups));
      layout.flat_groups.emplace_back();
    }
    FlatGroup& flat = layout.flat_groups.back();
    flat.tensors.push_back(tensor);
    flat.elements += tensor.elements();
    flat.share = options.stage == 3 ? flat.share + piece_of_tensor(tensor.elements(), options.ranks)
                                    : part_of_group(flat.elements, options.ranks);
  }
}

void check(const ExportOptions& options) {
  if (options.stage < 1 || options.stage > 3) {
    throw InputError("DeepSpeed has no shards in stage {}; choose stage 1, 2 or 3", options.stage);
  }
  if (options.ranks < 1 || options.ranks > max_ranks) {
    throw InputError("cannot export for {} ranks; choose from 1 to {}", options.ranks,
                     format_count(max_ranks));
  }
  if (options.sub_group_size < 0) {
    throw InputError("sub_group_size is {}; use the value in ds_config.json, which is 0 or more",
                     options.sub_group_size);
  }
}

}  // namespace

ExportLayout lay_out_export(const SavedState& state, const ExportOptions& options) {
  check(options);
  ExportLayout layout;
  std::vector<TensorInfo> decayed;
  std::vector<TensorInfo> others;
  for (const proto::TensorRecord* record : in_module_order(state.manifest())) {
    const TensorInfo tensor = info_of(*record);
    layout.tensors.push_back(tensor);
    const bool decays = options.single_group || tensor.shape.size() > 1;
    (record->frozen() ? layout.frozen : decays ? decayed : others).push_back(tensor);
  }
  add_group(layout, decayed, true, options);
  add_group(layout, others, false, options);
  if (layout.flat_groups.empty()) {
    throw InputError("{} has no trained tensor, and DeepSpeed needs one; export it in another format",
                     printable_line(state.folder().string()));
  }
  return layout;
}

}  // namespace zrun::deepspeed
