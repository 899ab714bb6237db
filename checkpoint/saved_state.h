#pragma once

#include <functional>
#include <memory>
#include <span>

#include "checkpoint/manifest.h"
#include "core/tensor.h"

namespace zrun {

// A file that is not as it was written.
struct Damage {
  // Ordered by severity. A resume needs the state, other programs also need the header, and users often edit
  // the companion files.
  enum class Place { state, header, companion };

  Place place = Place::state;
  std::string message;  // The file's path and what is wrong with it, without advice.
};

struct Verification {
  enum class Scope { all, what_reading_leaves };

  Scope scope = Scope::all;
  // Callers with the same `shares` divide the work among them.
  int share = 0;
  int shares = 1;
  std::function<void(int64_t done_bytes, int64_t total_bytes)> progress = [](int64_t, int64_t) {};
};

// The weights and optimizer state of one step, whichever program, world size, ZeRO stage or dtypes wrote
// them. The values are known to be intact once every share of a verification, of either scope, has passed.
class SavedState {
 public:
  virtual ~SavedState() = default;

  virtual const Path& folder() const = 0;

  // For a DeepSpeed checkpoint, the manifest is inferred from its files and has no extents.
  virtual const proto::Manifest& manifest() const = 0;

  // MASTER gives the most precise weights that were saved. A frozen tensor's moments are zero.
  virtual void read(const std::string& tensor, StateField field, int64_t first_element,
                    std::span<float> values) = 0;

  // A small file, such as config.json. Throws an InputError if it is missing or damaged.
  virtual std::string read_whole_file(std::string_view name) = 0;

  // Returns at most one entry for each damaged file.
  virtual std::vector<Damage> verify(const Verification& how) = 0;

  void require_optimizer_state() const;
  // Describes the first mismatch with these tensors. Empty if there is none.
  std::string difference_from(std::span<const TensorInfo> tensors) const;
  // Throws unless the checkpoint holds exactly these tensors, and their state.
  void require(std::span<const TensorInfo> tensors) const;
};

// Opens a zrun or DeepSpeed checkpoint. An InputError names the file that caused it.
std::unique_ptr<SavedState> open_checkpoint(FileSystem& files, const Path& folder);

}  // namespace zrun
