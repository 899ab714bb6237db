// ZeRO-sharded AdamW, with checkpoints, for a model of your own.
#pragma once

#include <zrun/adamw.h>
#include <zrun/job.h>

#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <span>

namespace zrun {

namespace detail {
struct OptimizerState;
}

enum class Precision { fp32, bf16 };

// The precision of AdamW's moments. With fp32, bf16 weights get an fp32 master copy; the others round
// stochastically.
enum class StatePrecision { fp32, bf16, int8 };

// `automatic` is a GPU if the job has any.
enum class DeviceChoice { cpu, cuda, automatic };

struct OptimizerOptions {
  // What is divided among the ranks: 0, nothing; 1, the state; 2, the gradients too; 3, the weights too.
  int stage = 2;
  Precision weights = Precision::fp32;
  StatePrecision state = StatePrecision::fp32;
  DeviceChoice device = DeviceChoice::cpu;
  // CUDA's index. By default each rank takes the first that no lower rank has.
  std::optional<int> gpu{};
  // For a CPU. By default the host's cores are shared among its ranks.
  std::optional<int> threads{};
  bool offload_state = false;  // Keeps the state in the host's memory.
  std::uint64_t seed = 0;      // For stochastic rounding.
  // What else defines your run, such as its dataset and learning rate, as UTF-8 text. Checkpoints record rank
  // 0's, and resume() refuses a checkpoint that has another value for one of them.
  std::map<std::string, std::string> run_settings{};
};

struct NamedShape {
  std::string name;                 // UTF-8, and unique in the model.
  std::vector<std::int64_t> shape;  // Empty for a scalar.
};

// Tensors that are gathered and reduced together, such as those of one layer. Outside its own share, a rank
// holds two units' gradients at a time in stages 2 and 3, and two units' weights in stage 3.
using UnitShapes = std::vector<NamedShape>;

// Contiguous values in the memory of the optimizer's device. It owns nothing. Without data it is absent.
struct Values {
  const void* data = nullptr;
  std::int64_t count = 0;
  Precision type = Precision::fp32;
};

struct GradientOptions {
  float scale = 1;  // Ranks and calls are summed, so a mean needs one over their number.
  // More gradients of this unit will follow before the step. Stages 0 and 1 then send nothing yet.
  bool more_follow = false;
};

struct StepResult {
  double gradient_norm = 0;  // Before clipping.
  bool skipped = false;      // The norm was not finite, so nothing has changed.
};

// Contents by name.
using CheckpointFiles = std::map<std::string, std::string>;

struct SaveOptions {
  // Whatever else a resume needs, such as the place in the data. Rank 0's are written.
  CheckpointFiles files{};
  // Deletes the run's older checkpoints beyond this many; 0 keeps all. The newest checkpoint whose weights
  // have given a finite gradient always stays, so with 1 the previous checkpoint is deleted at the next step.
  int keep = 0;
  // Returns before the checkpoint is written. The next step waits only until the state has been read.
  bool background = false;
};

// Owns a model's weights, gradients and optimizer state; you compute the gradients.
//
// Every call that is not const is collective, as are making and destroying one; job.h has the rules. A wrong
// argument throws on its own rank and changes nothing. A failure to allocate, save or load throws on every
// rank, and the program may continue.
//
// On a CPU, a call returns once it has read its arguments, and its results can be read. On a GPU, it takes
// its place in the stream of use_stream() and the host does not wait, unless the result is a number or a
// file. It also makes that GPU the thread's current one. On both, reducing and gathering continue in the
// background.
class Optimizer {
 public:
  static constexpr double no_clipping = std::numeric_limits<double>::infinity();

  // Allocates all that training needs. Fill the weights with set_weights(), load() or resume().
  Optimizer(Job& job, const std::vector<UnitShapes>& units, const OptimizerOptions& options = {});
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer();

  std::vector<UnitShapes> units() const;
  // CUDA's index; nothing on a CPU.
  std::optional<int> gpu() const;
  // The calls of step() so far, with those that a loaded checkpoint had seen.
  std::int64_t steps() const;

  // A cudaStream_t, for the calls that follow; at first the default stream. It is not collective.
  void use_stream(void* stream);

  // Gives all ranks rank 0's values, one for each tensor of the unit. Not between a gradient and its step.
  void set_weights(int unit, std::span<const Values> values);

  // The unit's tensors, to be read only. Ask again after each step, set_weights() or load. Below stage 3 the
  // addresses never change. In stage 3 they hold until the next call for any unit, and the unit that comes
  // next in the same direction is fetched meanwhile.
  std::vector<Values> weights(int unit);

  // Adds this rank's gradients, one for each tensor of the unit. Units may come in any order, and often. A
  // tensor for which no rank has a gradient is not updated, as in PyTorch: it does not decay either.
  void add_gradients(int unit, std::span<const Values> gradients, const GradientOptions& options = {});

  // The 2-norm of the gradient so far, over all tensors.
  double gradient_norm();
  void discard_gradients();

  // Clips the summed gradient, updates the weights, and discards the gradient.
  StepResult step(const AdamW& settings, double max_gradient_norm = no_clipping);
  // With settings for each tensor, counted through all units.
  StepResult step(std::span<const AdamW> settings, double max_gradient_norm = no_clipping);

  // Writes folder/checkpoint-STEPS, whole or not at all, and returns that path. All ranks must see `folder`.
  // Checkpoints of another run, and those of that step or later, move into folder/superseded-N. A run's own
  // are in folders that it has loaded from or saved to.
  std::filesystem::path save(const std::filesystem::path& folder, const SaveOptions& options = {});
  // Waits for a background save, and throws if it failed. The next save() does the same first. The destructor
  // waits too, but can report a failure only to the job's `notify`.
  void wait_for_save();

  // Verifies and loads a checkpoint with the same names and shapes, whatever ranks, stage, units or types
  // wrote it, and returns its other files. If it is refused, nothing has changed.
  CheckpointFiles load(const std::filesystem::path& checkpoint);
  // Loads the newest checkpoint in `folder` that verifies, and returns nothing if there is no checkpoint at
  // all. It refuses a checkpoint of another run: one with another seed, run_settings or, for a Model, base
  // model.
  std::optional<CheckpointFiles> resume(const std::filesystem::path& folder);

  explicit Optimizer(std::unique_ptr<detail::OptimizerState> state);
  detail::OptimizerState& state() const { return *state_; }

 private:
  std::unique_ptr<detail::OptimizerState> state_;
};

}  // namespace zrun
