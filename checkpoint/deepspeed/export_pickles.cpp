#include "checkpoint/deepspeed/export.h"

#include <charconv>

#include "checkpoint/deepspeed/partition.h"
#include "checkpoint/model_weights.h"
#include "core/text.h"

namespace zrun::deepspeed {
namespace {

using namespace pickled;

constexpr std::string_view imitated_version = "0.19.6";

double number_setting(const proto::Manifest& manifest, std::string_view name) {
  const std::string_view value = setting_of(manifest, name);
  double number = 0;
  if (std::from_chars(value.data(), value.data() + value.size(), number).ec != std::errc{}) {
    throw InputError(
        "the checkpoint does not record its {}, which DeepSpeed needs; export it in another format", name);
  }
  return number;
}

// zrun saves no head only if it is tied. DeepSpeed may also have saved a model that has none.
bool has_tied_head(SavedState& state, const ExportLayout& layout) {
  const auto has = [&](std::string_view name) {
    return std::ranges::find(layout.tensors, name, &TensorInfo::name) != layout.tensors.end();
  };
  if (!has(embedding_weight) || has(head_weight)) return false;
  if (state.manifest().run().deepspeed_version().empty()) return true;
  std::string contents;
  try {
    contents = state.read_whole_file(config_name);
  } catch (const InputError&) {
    return true;  // A language model is far likelier than one without a head.
  }
  const std::string origin = printable_line((state.folder() / config_name).string());
  const Json config = parse_json(contents, origin);
  return JsonFields(config, origin).flag_or("tie_word_embeddings", true);
}

Pickled shapes_of(const std::vector<TensorInfo>& tensors) {
  Members shapes;
  for (const TensorInfo& tensor : tensors) {
    shapes.emplace_back(tensor.name, call(global("torch", "Size"), {integer_tuple(tensor.shape)}));
  }
  return dict(shapes);
}

}  // namespace

DType module_type(const proto::Manifest& manifest) {
  return setting_of(manifest, "bf16") == "false" ? DType::f32 : DType::bf16;
}

ExportPickles::ExportPickles(SavedState& state, const ExportLayout& layout, const ExportOptions& options)
    : manifest_(state.manifest()),
      layout_(layout),
      options_(options),
      tied_(has_tied_head(state, layout)),
      learning_rate_(manifest_.progress().has_next_learning_rate()
                         ? manifest_.progress().next_learning_rate()
                         : number_setting(manifest_, "learning_rate")),
      parameter_groups_(parameter_groups()) {}

// These replace the groups of whichever Adam loads them. DeepSpeed's own need bias_correction.
Pickled ExportPickles::parameter_groups() const {
  const auto number = [&](std::string_view name) { return real(number_setting(manifest_, name)); };
  Items groups;
  for (const ParameterGroup& group : layout_.parameter_groups) {
    Items members(group.flat_groups.size());
    std::ranges::transform(group.flat_groups, members.begin(), integer);
    groups.push_back(dict({{"lr", real(learning_rate_)},
                           {"betas", tuple({number("adam_beta1"), number("adam_beta2")})},
                           {"eps", number("adam_epsilon")},
                           {"weight_decay", group.decays ? number("weight_decay") : real(0)},
                           {"bias_correction", boolean(true)},
                           {"amsgrad", boolean(false)},
                           {"params", list(members)}}));
  }
  return list(groups);
}

// DeepSpeed's schedulers read the first key, and the LambdaLR that transformers makes reads the others.
Pickled ExportPickles::scheduler() const {
  const int64_t step = manifest_.progress().step();
  const size_t groups = layout_.parameter_groups.size();
  return dict({{"last_batch_iteration", integer(step - 1)},
               {"last_epoch", integer(step)},
               {"_step_count", integer(step + 1)},
               {"_last_lr", list(Items(groups, real(learning_rate_)))},
               {"lr_lambdas", list(Items(groups, none()))}});
}

Pickled ExportPickles::model_file(Members module, const Members& frozen_pieces) const {
  Members aliases;
  if (tied_) {
    const Pickled embedding =
        std::ranges::find(module, embedding_weight, &Members::value_type::first)->second;
    module.emplace_back(head_weight, embedding);
    aliases.emplace_back(head_weight, text(embedding_weight));
  }
  Items shapes;
  for (const FlatGroup& group : layout_.flat_groups) shapes.push_back(shapes_of(group.tensors));
  const proto::Progress& progress = manifest_.progress();
  const int64_t batch_size = manifest_.run().global_batch_size();
  return dict({{"module", dict(module)},
               {"buffer_names", list({})},
               {"optimizer", none()},
               {"param_shapes", list(shapes)},
               {"shared_params", dict(aliases)},
               {"frozen_param_shapes", layout_.frozen.empty() ? none() : shapes_of(layout_.frozen)},
               {"frozen_param_fragments", layout_.frozen.empty() ? none() : dict(frozen_pieces)},
               {"lr_scheduler", scheduler()},
               {"global_steps", integer(progress.step())},
               {"skipped_steps", integer(std::max<int64_t>(progress.step() - progress.updates(), 0))},
               {"dp_world_size", integer(options_.ranks)},
               {"mp_world_size", integer(1)},
               {"ds_config", batch_size > 0 ? dict({{"train_batch_size", integer(batch_size)}}) : dict({})},
               {"ds_version", text(imitated_version)}});
}

Pickled ExportPickles::shard(const Items& tensors) const {
  Items weights;
  Entries moments;
  for (size_t first = 0; first < tensors.size(); first += shard_fields.size()) {
    moments.emplace_back(integer(std::ssize(weights)),
                         dict({{"step", integer(manifest_.progress().updates())},
                               {"exp_avg", tensors[first + 1]},
                               {"exp_avg_sq", tensors[first + 2]}}));
    weights.push_back(tensors[first]);
  }
  const Pickled adam = dict({{"state", mapping(moments)}, {"param_groups", parameter_groups_}});
  const Pickled ranks = integer(options_.ranks);
  Members zero{{"zero_stage", integer(options_.stage)}, {"ds_version", text(imitated_version)}};
  if (options_.stage == 3) {
    const Pickled no_scaling = instance(global("deepspeed.runtime.fp16.loss_scaler", "LossScaler"),
                                        {{"cur_scale", real(1)}, {"dynamic", boolean(false)}});
    zero.insert(zero.end(), {{"partition_count", ranks},
                             {"loss_scaler", no_scaling},
                             {"dynamic_loss_scale", boolean(false)},
                             {"overflow", boolean(false)},
                             {"optimizer_state_dict", adam},
                             {"fp32_flat_groups", list(weights)}});
  } else {
    zero.insert(zero.end(), {{"partition_count", list(Items(weights.size(), ranks))},
                             {"base_optimizer_state", adam},
                             {"single_partition_of_fp32_groups", list(weights)}});
  }
  return dict({{"optimizer_state_dict", dict(zero)}, {"ds_version", text(imitated_version)}});
}

}  // namespace zrun::deepspeed
