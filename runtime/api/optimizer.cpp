#include "comm/every_rank.h"
#include "runtime/api/arguments.h"
#include "runtime/session/hardware/hardware.h"

namespace zrun {
namespace {

// The engine of a model that zrun knows only by its shapes.
struct BareEngine {
  ModelLayout layout;
  std::unique_ptr<Hardware> hardware;
  Arena arena;
  std::unique_ptr<Engine> engine;
};

std::unique_ptr<detail::OptimizerState> start_optimizer(detail::JobState& job,
                                                        const std::vector<UnitShapes>& units,
                                                        const OptimizerOptions& options) {
  Communicator& ranks = *job.communicator;
  job.end_turn();
  const auto bare = std::make_shared<BareEngine>();
  on_every_rank(ranks, [&] { bare->layout = layout_for(units); });
  const std::optional<int> gpu = gpu_for(options, job);
  const EngineOptions engine = engine_options_for(options, gpu);
  require_same_model(bare->layout, engine, "", ranks);
  const Sharding sharding{&bare->layout, engine, ranks.rank(), ranks.ranks()};
  bare->hardware = std::make_unique<Hardware>(
      HardwareOptions{
          .collectives = collective_calls(sharding), .threads = options.threads, .timeout = job.timeout},
      gpu, ranks, job.notify);
  on_every_rank(ranks, [&] {
    Device& device = bare->hardware->device();
    Arena counting;
    const Engine::Buffers buffers(counting, sharding);
    allocate_with_advice("use more ranks, a higher stage, or bf16 or int8 state",
                         [&] { bare->arena = Arena(device, counting.taken()); });
    bare->engine =
        std::make_unique<Engine>(device, bare->hardware->communicator(), bare->layout, engine, bare->arena);
  });
  auto state = std::make_unique<detail::OptimizerState>(*bare->engine);
  for (size_t unit = 0; unit < units.size(); ++unit) state->has_weights[unit] = units[unit].empty();
  state->join(job);
  state->owner = bare;
  state->memory = bare->arena;
  state->gpu = gpu;
  state->caller_stream = nullptr;
  return state;
}

const ModelLayout& layout_of(const detail::OptimizerState& state) { return *state.engine.sharding().layout; }

}  // namespace

namespace detail {

Engine& OptimizerState::enter() {
  if (job != nullptr) job->give_turn_to(*this);
  if (caller_stream) engine.stream().wait_for_foreign(*caller_stream);
  return engine;
}

void OptimizerState::leave() const { engine.stream().make_foreign_wait(caller_stream.value_or(nullptr)); }

void OptimizerState::require_weights(int unit) const {
  if (!has_weights[unit]) throw InputError("unit {} has no weights yet; call set_weights, or load", unit);
}

void OptimizerState::require_all_weights() const {
  for (int unit = 0; unit < std::ssize(has_weights); ++unit) require_weights(unit);
}

}  // namespace detail

Optimizer::Optimizer(Job& job, const std::vector<UnitShapes>& units, const OptimizerOptions& options)
    : Optimizer(start_optimizer(job.state(), units, options)) {}

Optimizer::Optimizer(std::unique_ptr<detail::OptimizerState> state) : state_(std::move(state)) {}

Optimizer::~Optimizer() {
  if (state_->job == nullptr) return;
  if (state_->job->engine_in_turn == &state_->engine) state_->job->engine_in_turn = nullptr;
  try {
    state_->engine.finish();
  } catch (const std::exception&) {
    return;  // The job has failed, so no rank waits for this one.
  }
}

std::vector<UnitShapes> Optimizer::units() const {
  std::vector<UnitShapes> units(layout_of(*state_).unit_count());
  for (const Parameter& parameter : layout_of(*state_).parameters()) {
    units[parameter.unit].push_back({parameter.info.name, parameter.info.shape});
  }
  return units;
}

std::optional<int> Optimizer::gpu() const { return state_->gpu; }

int64_t Optimizer::steps() const { return state_->steps; }

void Optimizer::use_stream(void* stream) { state_->caller_stream = stream; }

void Optimizer::set_weights(int unit, std::span<const Values> values) {
  const std::vector<Tensor> tensors = tensors_for(layout_of(*state_), unit, values);
  const auto is_absent = [](const Tensor& tensor) { return !tensor; };
  if (state_->engine.sharding().rank == 0 && std::ranges::any_of(tensors, is_absent)) {
    throw InputError("set_weights needs values for every tensor of unit {} on rank 0", unit);
  }
  if (state_->engine.has_gradients()) {
    throw InputError("weights cannot be set while there are gradients; step first, or discard them");
  }
  state_->saved_path_and_digest.reset();
  state_->enter().assign_weights(unit, tensors);
  state_->has_weights[unit] = true;
  state_->leave();
}

std::vector<Values> Optimizer::weights(int unit) {
  const ModelLayout& layout = layout_of(*state_);
  require_unit(layout, unit);
  state_->require_weights(unit);
  const bool goes_back =
      unit < std::exchange(state_->last_lent_unit, unit) || unit + 1 == layout.unit_count();
  const int next = goes_back ? unit - 1 : unit + 1;
  const Tensor whole = state_->enter().borrow(unit, next >= 0 ? std::optional(next) : std::nullopt);
  state_->leave();

  std::vector<Values> values;
  const Range members = layout.units()[unit].parameters;
  for (const Parameter& parameter : std::span(layout.parameters()).subspan(members.begin, members.size())) {
    values.push_back({whole.slice(parameter.elements).data, parameter.elements.size(),
                      whole.type == DType::bf16 ? Precision::bf16 : Precision::fp32});
  }
  return values;
}

void Optimizer::add_gradients(int unit, std::span<const Values> gradients, const GradientOptions& options) {
  const std::vector<Tensor> tensors = tensors_for(layout_of(*state_), unit, gradients);
  state_->enter().add_gradients(unit, tensors, options.scale, !options.more_follow);
  state_->leave();
}

double Optimizer::gradient_norm() { return state_->enter().gradient_norm(); }

void Optimizer::discard_gradients() { state_->engine.discard_gradients(); }

StepResult Optimizer::step(const AdamW& settings, double max_gradient_norm) {
  return step(std::vector(layout_of(*state_).parameters().size(), settings), max_gradient_norm);
}

StepResult Optimizer::step(std::span<const AdamW> settings, double max_gradient_norm) {
  require_settings(layout_of(*state_), settings, max_gradient_norm);
  state_->require_all_weights();
  Engine& engine = state_->enter();
  const double norm = engine.gradient_norm();
  const bool skipped = !std::isfinite(norm);
  if (skipped) {
    engine.discard_gradients();
  } else {
    engine.apply(settings, max_gradient_norm);
  }
  ++state_->steps;
  if (state_->job != nullptr) state_->job->communicator->begin_step(state_->steps + 1);
  return {norm, skipped};
}

}  // namespace zrun
