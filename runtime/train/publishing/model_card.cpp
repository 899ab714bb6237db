#include "runtime/train/publishing/model_card.h"

#include <cmath>
#include <ranges>

#include "checkpoint/model_files.h"
#include "core/file_operations.h"
#include "core/hash.h"
#include "core/json.h"
#include "core/text.h"
#include "hub_upload/api/replies.h"
#include "runtime/session/inputs/model_origin.h"
#include "runtime/train/publishing/loss_curve.h"

namespace zrun {
namespace {

// Released cards end in this, so its spelling must stay.
std::string seal_of(std::string_view text) {
  return fmt::format("<!-- zrun replaces this card only while it is unedited: {} -->\n",
                     to_hex(sha256(text)).substr(0, 16));
}

// A repository's name has no quote, bracket or backtick, so quotes and code spans keep it literal.
std::string introduction(const Config& config, std::string_view ending = "") {
  const bool has_parent = !config.model.reinit_weights && ModelOrigin::is_hub_id(config.model.base_model);
  const std::string kind = config.adapter.enabled ? "LoRA adapter" : "Model";
  const std::string parent = config.model.base_model.string();
  std::string text = fmt::format("---\nlibrary_name: {}\npipeline_tag: text-generation\n",
                                 config.adapter.enabled ? "peft" : "transformers");
  if (has_parent) text += fmt::format("base_model: \"{}\"\n", parent);
  text += fmt::format(
      "tags:\n- zrun\n- generated_from_trainer\n---\n\n# {}\n\n",
      config.publishing.hub_model_id.empty() ? kind : fmt::format("`{}`", config.publishing.hub_model_id));
  if (has_parent) {
    text += fmt::format("Fine-tuned from [`{0}`](https://huggingface.co/{0})", parent);
  } else {
    text += config.model.reinit_weights ? "Trained from scratch" : "Fine-tuned";
  }
  return text + fmt::format("{} with zrun " ZRUN_VERSION ".\n", ending);
}

std::string last_loss_row(std::string_view name, const LossSeries& series) {
  for (const LossPoint& point : series | std::views::reverse) {
    if (!std::isfinite(point.loss)) continue;
    return fmt::format("| {} | {:.5g} | {} |\n", name, point.loss, format_count(std::llround(point.step)));
  }
  return "";
}

std::string settings_table(const Config& config, const Json& state) {
  std::string table = "\n## Training\n\n| Setting | Value |\n|---|---|\n";
  const auto add = [&](std::string_view name, const auto& value) {
    table += fmt::format("| {} | {} |\n", name, value);
  };
  add("Steps", format_count(hub::integer_member(state, "global_step", 0)));
  if (config.evaluation.loads_best()) {
    add("Weights of step", format_count(hub::integer_member(state, "best_global_step", 0)));
  }
  if (const Json& epochs = hub::member(state, "epoch"); epochs.is_number()) {
    add("Epochs", fmt::format("{:.4g}", epochs.get<double>()));
  }
  add("Tokens", format_count(hub::integer_member(state, "num_input_tokens_seen", 0)));
  add("`sequence_len`", config.data.sequence_len);
  add("`micro_batch_size`", config.batch.micro_batch_size);
  if (config.batch.global_batch_size) add("`global_batch_size`", *config.batch.global_batch_size);
  if (config.batch.gradient_accumulation_steps) {
    add("`gradient_accumulation_steps`", *config.batch.gradient_accumulation_steps);
  }
  if (config.data.sample_packing) add("`sample_packing`", true);
  if (config.adapter.enabled) add("`adapter`", "lora, as in `adapter_config.json`");
  if (config.adapter.enabled && config.adapter.plus_ratio) {
    add("`loraplus_lr_ratio`", *config.adapter.plus_ratio);
  }
  add("`learning_rate`", config.optimizer.learning_rate);
  add("`lr_scheduler`", lr_scheduler_name(config.optimizer.lr_scheduler));
  if (config.optimizer.warmup_steps) add("`warmup_steps`", *config.optimizer.warmup_steps);
  if (config.optimizer.warmup_ratio) add("`warmup_ratio`", *config.optimizer.warmup_ratio);
  const AdamWSettings& adamw = config.optimizer.adamw;
  add("Optimizer",
      fmt::format("AdamW, betas {} and {}, epsilon {}", adamw.beta1, adamw.beta2, adamw.epsilon));
  add("`weight_decay`", adamw.weight_decay);
  add("`max_grad_norm`", adamw.max_grad_norm);
  add("Weights", type_name(config.model.weight_type()));
  add("`optimizer_state`", type_name(config.state_type()));
  add("`zero_stage`", config.sharding.zero_stage);
  add("`seed`", config.seed);
  return table;
}

bool holds_unedited_card(FileSystem& files, const Path& folder) {
  return files.exists(folder / readme_name) &&
         is_unedited_card(read_file(files, folder / readme_name, 16 * mebi));
}

bool holds_foreign_curve(FileSystem& files, const Path& folder) {
  return files.exists(folder / loss_curve_name) &&
         !is_loss_curve(read_file(files, folder / loss_curve_name, 16 * mebi));
}

// The card is published, so it holds only numbers and repository names: no paths or other text from the user.
ModelCard make_model_card(const Config& config, const Json& trainer_state) {
  const Json& history = hub::member(trainer_state, "log_history");
  const LossSeries training = read_losses(history, "loss");
  const LossSeries evaluation = read_losses(history, "eval_loss");
  ModelCard card{.readme = introduction(config), .loss_curve = draw_loss_curve(training, evaluation)};
  if (!card.loss_curve.empty()) {
    card.readme += fmt::format(
        "\n## Loss\n\n| | Last loss | At step |\n|---|---|---|\n{}{}\n![The loss over the steps]({})\n\n"
        "All figures are in `trainer_state.json`.\n",
        last_loss_row("Training", training), last_loss_row("Evaluation", evaluation), loss_curve_name);
  }
  card.readme += settings_table(config, trainer_state) + "\n";
  card.readme += seal_of(card.readme);
  return card;
}

// Writes nothing and returns false if the folder has a README.md that the user wrote or edited.
bool save_model_card(FileSystem& files, const Path& folder, const ModelCard& card) {
  const Path readme = folder / readme_name;
  if (files.exists(readme) && !holds_unedited_card(files, folder)) return false;
  // Half a card would count as an edited one, and never be replaced.
  const Path draft = folder / ".zrun-card";
  if (!card.loss_curve.empty() && !holds_foreign_curve(files, folder)) {
    replace_file(files, folder / loss_curve_name, card.loss_curve, draft);
  }
  replace_file(files, readme, card.readme, draft);
  files.sync_folder(folder);
  return true;
}

}  // namespace

bool is_unedited_card(std::string_view readme) {
  const size_t seal_bytes = seal_of("").size();
  return readme.size() > seal_bytes &&
         readme.ends_with(seal_of(readme.substr(0, readme.size() - seal_bytes)));
}

std::optional<ModelCard> write_model_card(const Config& config, Feedback& feedback) {
  std::optional<ModelCard> card;
  try {
    card = make_model_card(config, read_json_object(config.saving.output_dir / trainer_state_name, gibi));
    if (!save_model_card(local_files(), config.saving.output_dir, *card)) {
      feedback.notify(note("kept {}, because zrun did not write it or it has been edited{}",
                           printable_line((config.saving.output_dir / readme_name).string()),
                           config.publishing.hub_model_id.empty() ? "" : "; it is not uploaded"));
    }
  } catch (const std::exception& exception) {
    feedback.notify(warning("{}: {}", card ? "the model card is not saved" : "there is no model card",
                            printable_line(as_error(exception).what())));
  }
  return card;
}

void write_merged_model_card(const Config& config, const Path& folder, Feedback& feedback) {
  Config whole;
  whole.model.base_model = config.model.base_model;
  ModelCard card{.readme = introduction(whole, " by LoRA, and merged") + "\n"};
  card.readme += seal_of(card.readme);
  try {
    save_model_card(local_files(), folder, card);
  } catch (const Error& error) {
    feedback.notify(warning("the model card is not saved: {}", printable_line(error.what())));
  }
}

void refresh_model_card(const Config& config, Feedback& feedback) {
  FileSystem& files = local_files();
  const Path curve = config.saving.output_dir / loss_curve_name;
  try {
    if (!files.exists(config.saving.output_dir / readme_name)) {
      if (!holds_foreign_curve(files, config.saving.output_dir)) files.remove_all(curve);
      return;
    }
    if (!files.exists(curve) && !holds_unedited_card(files, config.saving.output_dir)) return;
  } catch (const Error& error) {
    return feedback.notify(warning("an earlier model card may be left: {}", printable_line(error.what())));
  }
  write_model_card(config, feedback);
}

}  // namespace zrun
