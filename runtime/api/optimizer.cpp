#include "comm/every_rank.h"
#include "runtime/api/arguments.h"

namespace zrun {
namespace {

std::unique_ptr<detail::OptimizerState> start_optimizer(detail::JobState& job,
                                                        const std::vector<UnitShapes>& units,
                                                        const OptimizerOptions& options) {
  JobControl& ranks = *job.control;
  job.finish_active_engine();
  auto state = std::make_unique<detail::OptimizerState>(job);
  on_every_rank(ranks, [&] { state->layout = layout_for(units); });
  state->gpu = gpu_for(options, job);
  EngineOptions engine = engine_options_for(options, state->gpu);
  require_same_model(state->layout, engine, "", ranks);
  // The caller's gradients must be added in the order of the ranks. It may also edit its weights on every
  // rank, so the ranks of a single host must not share them.
  if (const Hosts hosts = find_hosts(ranks); hosts.count() > 1 && hosts.are_consecutive()) {
    engine.hosts = hosts;
  }

  const Sharding sharding{&state->layout, engine, ranks.rank(), ranks.ranks()};
  state->hardware = std::make_unique<Hardware>(HardwareOptions{.collectives = collective_calls(sharding),
                                                               .hosts = engine.hosts,
                                                               .threads = options.threads,
                                                               .timeout = job.timeout},
                                               state->gpu, ranks, job.notify);
  state->start(options, "use more ranks, a higher stage, or bf16 or int8 state",
               [&] { return std::make_unique<Session>(*state->hardware, state->layout, engine); });
  for (size_t unit = 0; unit < units.size(); ++unit) state->has_weights[unit] = units[unit].empty();
  return state;
}

const ModelLayout& layout_of(const detail::OptimizerState& state) { return state.session->layout(); }

// The indices of the parameters in the order that callers see. A Model stores the weights of q, k and v
// before their biases, but lists each module's tensors together, as transformers does.
std::vector<int> listed_order(const Session& session, bool is_model) {
  const std::vector<Parameter>& parameters = session.layout().parameters();
  std::vector<int> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  if (!is_model) return order;
  std::map<std::string, int> first_of_module;
  std::vector<int> keys;
  for (const int index : order) {
    const std::string& name = parameters[index].info.name;
    keys.push_back(first_of_module.try_emplace(name.substr(0, name.rfind('.')), index).first->second);
  }
  std::ranges::stable_sort(order, {}, [&](int index) { return keys[index]; });
  return order;
}

// A list of the wrong length is left as it is, for the check that follows to refuse.
template <class Value>
std::vector<Value> in_stored_order(const detail::OptimizerState& state, Range parameters,
                                   std::span<const Value> listed) {
  std::vector<Value> stored(listed.begin(), listed.end());
  for (int64_t i = 0; i < parameters.size() && parameters.size() == std::ssize(listed); ++i) {
    stored[state.listed_order[parameters.begin + i] - parameters.begin] = listed[i];
  }
  return stored;
}

std::vector<Tensor> stored_tensors(const detail::OptimizerState& state, int unit,
                                   std::span<const Values> values) {
  const ModelLayout& layout = layout_of(state);
  require_unit(layout, unit);
  return tensors_for(layout, unit, in_stored_order(state, layout.units()[unit].parameters, values));
}

CheckpointFiles load_opened(detail::OptimizerState& state, LibraryCheckpoints::Opened opened) {
  state.enter();
  state.has_weights.assign(state.has_weights.size(), false);  // In case the disk fails halfway.
  state.checkpoints->load(opened);
  state.has_weights.assign(state.has_weights.size(), true);
  return std::move(opened.files);
}

}  // namespace

namespace detail {

void OptimizerState::start(const OptimizerOptions& options, std::string_view advice,
                           const std::function<std::unique_ptr<Session>()>& allocate) {
  on_every_rank(*job.control, [&] {
    try {
      session = allocate();
    } catch (const OutOfMemory& error) {
      throw OutOfMemory(error.shortage(), advice);
    }
  });
  number = job.optimizers_made++;
  listed_order = zrun::listed_order(*session, model != nullptr);
  has_weights.assign(session->layout().unit_count(), true);
  checkpoints = std::make_unique<LibraryCheckpoints>(*session, job.notify);
  checkpoints->settings = options.run_settings;
  checkpoints->settings["the optimizer's seed"] = std::to_string(options.seed);
}

Session& OptimizerState::enter() {
  job.switch_to(*this);
  session->engine().stream().wait_for_foreign(caller_stream);
  return *session;
}

void OptimizerState::leave() const { session->engine().stream().make_foreign_wait(caller_stream); }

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
  const Engine& engine = state_->session->engine();
  if (state_->job.active_engine == &engine) state_->job.active_engine = nullptr;
  try {
    engine.finish();
  } catch (const std::exception&) {
    return;  // The job has failed, so no rank waits for this one.
  }
}

std::vector<UnitShapes> Optimizer::units() const {
  std::vector<UnitShapes> units(layout_of(*state_).unit_count());
  for (const int index : state_->listed_order) {
    const Parameter& parameter = layout_of(*state_).parameters()[index];
    units[parameter.unit].push_back({parameter.info.name, parameter.info.shape});
  }
  return units;
}

std::optional<int> Optimizer::gpu() const { return state_->gpu; }

int64_t Optimizer::steps() const { return state_->session->steps(); }

void Optimizer::use_stream(void* stream) { state_->caller_stream = stream; }

void Optimizer::set_weights(int unit, std::span<const Values> values) {
  const std::vector<Tensor> tensors = stored_tensors(*state_, unit, values);
  const auto is_absent = [](const Tensor& tensor) { return !tensor; };
  if (state_->session->engine().sharding().rank == 0 && std::ranges::any_of(tensors, is_absent)) {
    throw InputError("set_weights needs values for every tensor of unit {} on rank 0", unit);
  }
  if (state_->session->engine().has_gradients()) {
    throw InputError("weights cannot be set while there are gradients; step first, or discard them");
  }
  state_->checkpoints->release_state();
  state_->enter().engine().assign_weights(unit, tensors);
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
  const Tensor whole = state_->enter().engine().borrow(unit, next >= 0 ? std::optional(next) : std::nullopt);
  state_->leave();

  std::vector<Values> values;
  const Range members = layout.units()[unit].parameters;
  for (const int index : std::span(state_->listed_order).subspan(members.begin, members.size())) {
    const Parameter& parameter = layout.parameters()[index];
    values.push_back({whole.slice(parameter.elements).data, parameter.elements.size(),
                      whole.type == DType::bf16 ? Precision::bf16 : Precision::fp32});
  }
  return values;
}

void Optimizer::add_gradients(int unit, std::span<const Values> gradients, const GradientOptions& options) {
  const std::vector<Tensor> tensors = stored_tensors(*state_, unit, gradients);
  state_->enter().engine().add_gradients(unit, tensors, options.scale, !options.more_follow);
  state_->leave();
}

double Optimizer::gradient_norm() { return state_->enter().engine().gradient_norm(); }

void Optimizer::discard_gradients() { state_->session->engine().discard_gradients(); }

StepResult Optimizer::step(const AdamW& settings, double max_gradient_norm) {
  return step(std::vector(layout_of(*state_).parameters().size(), settings), max_gradient_norm);
}

StepResult Optimizer::step(std::span<const AdamW> settings, double max_gradient_norm) {
  const std::vector<AdamW> stored = in_stored_order(*state_, {0, std::ssize(state_->listed_order)}, settings);
  require_settings(layout_of(*state_), stored, max_gradient_norm);
  state_->require_all_weights();
  Session& session = state_->enter();
  const double norm = session.engine().gradient_norm();
  const bool skipped = !std::isfinite(norm);
  if (skipped) {
    session.skip_step();
  } else {
    state_->checkpoints->release_state();
    // A model whose activations overflow can give a gradient of exactly zero.
    if (norm > 0) state_->checkpoints->prove_weights();
    session.step(stored, max_gradient_norm);
  }
  state_->job.control->begin_step(session.steps() + 1);
  return {norm, skipped};
}

Path Optimizer::save(const Path& folder, const SaveOptions& options) {
  on_every_rank(*state_->job.control, [&] { state_->require_all_weights(); });
  state_->enter().engine().finish();
  return state_->checkpoints->save(folder, options);
}

void Optimizer::wait_for_save() { state_->checkpoints->wait(); }

CheckpointFiles Optimizer::load(const Path& checkpoint) {
  return load_opened(*state_, state_->checkpoints->open(checkpoint));
}

std::optional<CheckpointFiles> Optimizer::resume(const Path& folder) {
  std::optional<LibraryCheckpoints::Opened> newest = state_->checkpoints->open_newest(folder);
  return newest ? std::optional(load_opened(*state_, std::move(*newest))) : std::nullopt;
}

}  // namespace zrun
