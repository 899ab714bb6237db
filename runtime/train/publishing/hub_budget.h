#pragma once

#include "hub_upload/storage.h"
#include "runtime/config/config.h"

namespace zrun {

// What is left of the account's storage, if its limit is known.
std::optional<int64_t> room_on_hub(const Config& config, const hub::Storage& storage);

// How many of a run's saves the Hub's storage can take, so that the final model still fits.
class StorageBudget {
 public:
  StorageBudget(const Config& config, int64_t checkpoint_bytes, int64_t model_bytes);

  int64_t save_bytes() const { return save_bytes_; }
  int64_t model_bytes() const { return model_bytes_; }
  // The peak storage for this many saves and the final model.
  int64_t needed_bytes(int64_t saves) const;
  int64_t affordable_saves(int64_t room_bytes) const;

  struct Moment {
    int64_t step = 0;
    int64_t sent_step = 0;  // The step of the newest save on the Hub.
    int64_t total_steps = 0;
    int64_t saves_left = 0;  // Including this save.
    int64_t saves_held = 0;  // Saves that are on the Hub now.
  };
  // Whether to upload this save. If not all saves fit, the uploads are spread evenly over the rest of the
  // run.
  bool admits(const Moment& moment, int64_t room_bytes) const;

  // A sentence for the user about storage. `saves` is nullopt if it depends on data that has not been read
  // yet.
  std::string forecast(std::optional<int64_t> saves, std::optional<int64_t> room_bytes) const;

 private:
  std::string_view save_name_;
  int64_t save_bytes_;
  int64_t model_bytes_;
  std::optional<int64_t> most_kept_;
};

// Keeps a run under the Hub's limit on commits, which is 128 an hour at its lowest.
class CommitAllowance {
 public:
  bool allows(double now_s) const { return earned_back_s_ - now_s < burst * interval_s; }
  void spend(double now_s) { earned_back_s_ = std::max(earned_back_s_, now_s) + interval_s; }

 private:
  static constexpr double burst = 30;
  static constexpr double interval_s = 45;

  double earned_back_s_ = 0;
};

}  // namespace zrun
