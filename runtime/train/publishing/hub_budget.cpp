#include "runtime/train/publishing/hub_budget.h"

#include "core/text.h"

namespace zrun {

std::optional<int64_t> room_on_hub(const Config& config, const hub::Storage& storage) {
  const std::optional<int64_t> limit =
      config.publishing.hub_storage_limit ? config.publishing.hub_storage_limit : storage.limit_bytes;
  if (!limit) return std::nullopt;
  return std::max<int64_t>(*limit - storage.used_bytes, 0);
}

// The Hub deduplicates files, so a model that is also inside a checkpoint takes no extra storage.
StorageBudget::StorageBudget(const Config& config, int64_t checkpoint_bytes, int64_t model_bytes)
    : save_name_(config.publishes_checkpoints() ? "checkpoint" : "unfinished model"),
      save_bytes_(config.publishes_checkpoints() ? checkpoint_bytes : model_bytes),
      model_bytes_(model_bytes),
      most_kept_(config.publishing.hub_total_limit) {}

// An old save is freed only after the next one has been uploaded, so one extra must fit.
int64_t StorageBudget::needed_bytes(int64_t saves) const {
  if (most_kept_ && saves > *most_kept_) saves = *most_kept_ + 1;
  return (std::min(saves, (int64_t{1} << 62) / save_bytes_) * save_bytes_) + model_bytes_;
}

int64_t StorageBudget::affordable_saves(int64_t room_bytes) const {
  return std::max<int64_t>(room_bytes - model_bytes_, 0) / save_bytes_;
}

bool StorageBudget::admits(const Moment& moment, int64_t room_bytes) const {
  const int64_t affordable = affordable_saves(room_bytes);
  if (affordable == 0) return false;
  if (affordable >= moment.saves_left || (most_kept_ && affordable + moment.saves_held > *most_kept_)) {
    return true;
  }
  return moment.step - moment.sent_step >= ceil_div(moment.total_steps - moment.sent_step, affordable + 1);
}

std::string StorageBudget::forecast(std::optional<int64_t> saves, std::optional<int64_t> room_bytes) const {
  std::string text = fmt::format("the model takes {}", format_bytes(model_bytes_));
  if (!saves) {
    text += fmt::format(", and each {} {}", save_name_, format_bytes(save_bytes_));
  } else if (*saves > 0) {
    text = fmt::format("{} and the model take up to {}", format_count(*saves, save_name_),
                       format_bytes(needed_bytes(*saves)));
  }
  if (!room_bytes) return text + "; the account's storage limit is not known (set it with hub_storage_limit)";
  text += fmt::format("; the account has {} left", format_bytes(*room_bytes));
  if (*room_bytes < model_bytes_) return text + ", which is too little for the model";
  if (saves && needed_bytes(*saves) <= *room_bytes) return text;
  const int64_t affordable = affordable_saves(*room_bytes);
  return text + fmt::format(", so at most {} will be uploaded{}", format_count(affordable, save_name_),
                            affordable > 1 && !most_kept_ ? ", unless hub_total_limit frees older ones" : "");
}

}  // namespace zrun
