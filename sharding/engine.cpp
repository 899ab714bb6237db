#include "sharding/engine.h"

namespace zrun {
namespace {

// Kernels parallelize over rows, so a long vector is passed as a matrix and a remainder.
void scale_into(Stream& stream, const Tensor& in, float factor, const Tensor& out, bool accumulate) {
  const int64_t in_rows = in.elements() / grain_elements * grain_elements;
  for (const Range part : {Range{0, in_rows}, Range{in_rows, in.elements()}}) {
    if (part.empty()) continue;
    const int64_t columns = std::min(part.size(), grain_elements);
    const Tensor target = out.slice(part).shaped(part.size() / columns, columns);
    stream.run(op::Scale{in.slice(part).shaped(target.rows, columns), target, factor,
                         accumulate ? target : Tensor{}});
  }
}

}  // namespace

std::optional<int64_t> Round::micro_batch() const {
  const int own = engine_.sharding_.position();
  return own < position_.working_ranks ? std::optional(position_.first_micro_batch + own) : std::nullopt;
}

Stream& Round::stream() const { return engine_.stream(); }

UnitWeights Round::borrow(int unit) {
  expect(borrowed_ < borrow_order_.size() && borrow_order_[borrowed_] == unit,
         "borrows in the announced order");
  const bool more = ++borrowed_ < borrow_order_.size() || !ends_pass_;
  const auto next = more ? std::optional(borrow_order_[borrowed_ % borrow_order_.size()]) : std::nullopt;
  return engine_.weights_.borrow(unit, next);
}

GradientBuffer Round::open_gradient(int unit) {
  engine_.state_.end_update();
  return engine_.gradients_.open(unit, position_);
}

void Round::submit_gradient(int unit) {
  engine_.gradients_.submit(unit, position_);
  if (position_.last) engine_.sum_grain_squares(unit);
  const Range members = engine_.sharding_.layout->units()[unit].parameters;
  std::fill_n(engine_.has_gradient_.begin() + members.begin, members.size(), '1');
}

Tensor Round::loss_sum() const {
  return engine_.losses_.slice(
      Range{0, 1}.shifted(position_.first_micro_batch + engine_.sharding_.position()));
}

Engine::Buffers::Buffers(Arena& arena, const Sharding& sharding)
    : weights(arena, sharding),
      gradients(arena, sharding),
      state(arena, sharding),
      statistics(arena.take(MemoryUse::buffers, DType::f32, sharding.statistics_elements())) {
  if (sharding.shares_memory()) arena.set_sharers(sharding.ranks);
}

Engine::Engine(Device& device, Communicator& communicator, const ModelLayout& layout,
               const EngineOptions& options, Arena& arena, Trace* trace)
    : sharding_{&layout, options, communicator.rank(), communicator.ranks()},
      buffers_(arena, sharding_),
      streams_(device, communicator, trace),
      weights_(sharding_, streams_, buffers_.weights),
      gradients_(sharding_, streams_, buffers_.gradients),
      state_(sharding_, streams_, buffers_.state),
      grain_squares_(buffers_.statistics.slice({0, layout.grains()})),
      total_squares_(buffers_.statistics.slice(Range{0, 1}.shifted(grain_squares_.elements()))),
      losses_(buffers_.statistics.slice({grain_squares_.elements() + 1, buffers_.statistics.elements()})),
      counts_{.missed = std::vector<int64_t>(layout.parameters().size())},
      has_gradient_(layout.parameters().size(), '0') {}

void Engine::append_slices(int unit, Range range, const StateVectors& state,
                           std::vector<StateSlice>& slices) const {
  const Range members = sharding_.layout->units()[unit].parameters;
  for (int64_t index = members.begin; index < members.end; ++index) {
    const Range parameter = sharding_.layout->parameters()[index].elements;
    const Range common = parameter.overlap(range);
    if (common.empty()) continue;
    const Range local = common.shifted(-sharding_.held(unit).begin);
    const StateVectors own = state.slice(common.shifted(-range.begin));
    slices.push_back({.parameter = static_cast<int>(index),
                      .elements = common.shifted(-parameter.begin),
                      .weights = weights_.held(unit).slice(local),
                      .master = own.master,
                      .exp_avg = own.exp_avg,
                      .exp_avg_sq = own.exp_avg_sq,
                      .gradient = gradients_.held(unit).slice(local)});
  }
}

std::vector<StateSlice> Engine::slices_in(ShardRange range) const {
  state_.end_update();
  std::vector<StateSlice> slices;
  for (int unit = 0; unit < sharding_.layout->unit_count(); ++unit) {
    const Range part = (sharding_.*range)(unit, trained_segment);
    append_slices(unit, part, state_.held(unit).slice(part.shifted(-sharding_.held(unit).begin)), slices);
  }
  return slices;
}

std::vector<StateSlice> Engine::frozen_slices_in(ShardRange range) const {
  std::vector<StateSlice> slices;
  const std::vector<Parameter>& parameters = sharding_.layout->frozen_parameters();
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    const Range held = sharding_.held(parameter.unit, parameter.segment);
    const Range common = parameter.elements.overlap((sharding_.*range)(parameter.unit, parameter.segment));
    if (common.empty()) continue;
    slices.push_back(
        {.parameter = index,
         .elements = common.shifted(-parameter.elements.begin),
         .weights = weights_.held(parameter.unit, parameter.segment).slice(common.shifted(-held.begin))});
  }
  return slices;
}

void Engine::reclaim_weights() {
  state_.end_update();
  weights_.reclaim();
}

void Engine::publish_weights() {
  for (int unit = 0; unit < sharding_.layout->unit_count(); ++unit) {
    for (size_t segment = 0; segment < sharding_.segment_count(unit); ++segment) {
      weights_.publish(stream(), unit, segment);
    }
  }
}

// The values are reduced as a gradient to which the other ranks add zero. That is exact, and needs no
// broadcast collective.
void Engine::assign_weights(int unit, std::span<const Tensor> values) {
  expect(!has_gradients(), "no gradients while weights are assigned");
  const std::vector<Tensor> nothing(values.size());
  add_gradients(unit, sharding_.rank == 0 ? values : nothing, 1, true);
  discard_gradients();
  reclaim_weights();
  std::vector<StateSlice> slices;
  append_slices(unit, sharding_.held(unit), state_.held(unit), slices);
  for (const StateSlice& slice : slices) {
    stream().run(op::Convert{slice.gradient, slice.weights});
    if (slice.master) stream().run(op::Convert{slice.gradient, slice.master});
  }
  weights_.publish(stream(), unit);
}

void Engine::run_rounds(const Pass& pass, bool ends_step) {
  expect(pass.micro_batches > 0 && pass.micro_batches <= pass_capacity(),
         "a planned number of micro-batches");
  stream().run(op::Zero{buffers_.statistics});
  for_each_chunk({0, pass.micro_batches}, sharding_.ranks, [&](Range numbers) {
    const bool ends_pass = numbers.end == pass.micro_batches;
    Round round(*this,
                {numbers.begin, static_cast<int>(numbers.size()), ends_pass && ends_step, pass.rounding_key},
                ends_pass, pass.borrow_order);
    pass.compute(round);
    expect(round.borrowed_ == pass.borrow_order.size(), "every announced borrow");
  });
  streams_.order_after_compute(*streams_.communication);
}

void Engine::sum_grain_squares(int unit) {
  const Range owned = sharding_.owned(unit);
  if (owned.empty()) return;
  const Range grains{owned.begin / grain_elements, owned.end / grain_elements};
  const Tensor gradient = gradients_.held(unit).slice(owned.shifted(-sharding_.held(unit).begin));
  streams_.communication->run(op::SumRowSquares{
      .in = gradient.shaped(grains.size(), grain_elements),
      .out = grain_squares_.slice(grains.shifted(sharding_.layout->units()[unit].first_grain))});
}

PassResult Engine::read_result(int64_t micro_batches) {
  std::vector<float> figures(1 + micro_batches);
  const Range place = Range{0, std::ssize(figures)}.shifted(grain_squares_.elements());
  streams_.communication->download(buffers_.statistics.slice(place),
                                   std::as_writable_bytes(std::span(figures)));
  return {.loss_sums = {figures.begin() + 1, figures.end()}, .gradient_norm = std::sqrt(double{figures[0]})};
}

// Every statistic comes from one rank and is zero on the others, so all-reducing them is exact in any order.
PassResult Engine::sum_statistics(int64_t micro_batches) {
  streams_.communicator.all_reduce(*streams_.communication, buffers_.statistics);
  streams_.communication->run(op::Sum{grain_squares_, total_squares_});
  PassResult result = read_result(micro_batches);
  gradient_norm_ = result.gradient_norm;
  return result;
}

PassResult Engine::accumulate_gradients(const Pass& pass) {
  discard_gradients();
  run_rounds(pass, true);
  return sum_statistics(pass.micro_batches);
}

void Engine::add_gradients(const Pass& pass) {
  gradient_norm_.reset();
  run_rounds(pass, false);
}

void Engine::add_gradients(int unit, std::span<const Tensor> gradients, float scale, bool seem_last) {
  gradient_norm_.reset();
  state_.end_update();
  const RoundPosition round{.working_ranks = sharding_.ranks, .last = seem_last};
  const GradientBuffer buffer = gradients_.open(unit, round);
  int64_t index = sharding_.layout->units()[unit].parameters.begin;
  for (const Tensor& gradient : gradients) {
    const Tensor target = buffer.values.slice(sharding_.layout->parameters()[index].elements);
    if (gradient) {
      scale_into(stream(), gradient, scale, target, buffer.accumulate);
      has_gradient_[index] = '1';
    } else if (!buffer.accumulate) {
      stream().run(op::Zero{target});
    }
    ++index;
  }
  gradients_.submit(unit, round);
}

// A rank that has every gradient sends an empty string, which keeps the usual exchange small.
void Engine::share_which_have_gradients() {
  const bool has_all = has_gradient_.find('0') == std::string::npos;
  for (const std::string& flags : streams_.communicator.exchange(has_all ? "" : has_gradient_)) {
    for (size_t index = 0; index < has_gradient_.size(); ++index) {
      if (index >= flags.size() || flags[index] == '1') has_gradient_[index] = '1';
    }
    if (flags.empty()) break;
  }
}

double Engine::gradient_norm() {
  if (gradient_norm_) return *gradient_norm_;
  state_.end_update();
  streams_.order_after_compute(*streams_.communication);
  streams_.communication->run(op::Zero{buffers_.statistics});
  for (int unit = 0; unit < sharding_.layout->unit_count(); ++unit) {
    gradients_.settle(unit);
    sum_grain_squares(unit);
  }
  share_which_have_gradients();
  return sum_statistics(0).gradient_norm;
}

void Engine::discard_gradients() {
  // Until the norm has been read, a reduction may still be using the buffers.
  if (!gradient_norm_ && has_gradients()) streams_.make_compute_wait_for_communication();
  gradient_norm_.reset();
  gradients_.clear();
  std::ranges::fill(has_gradient_, '0');
}

PassResult Engine::evaluate(const Pass& pass) {
  run_rounds(pass, false);
  streams_.communicator.all_reduce(*streams_.communication, losses_);
  return read_result(pass.micro_batches);
}

void Engine::finish() const {
  state_.end_update();
  streams_.compute->synchronize();
  streams_.communication->synchronize();
}

// Works unit by unit, so that the all-gather of one unit overlaps the update of the next.
void Engine::apply(std::span<const AdamW> by_parameter, double norm_limit) {
  const double clipping = clipping_factor(gradient_norm(), norm_limit);
  const int64_t update = ++counts_.updates;
  reclaim_weights();
  state_.begin_update();
  Stream& updater = state_.update_stream();
  const Lane lane = &updater == &stream() ? Lane::compute : Lane::to_device;
  std::vector<StateSlice> slices;
  for (int unit = 0; unit < sharding_.layout->unit_count(); ++unit) {
    state_.update(unit, [&](Range elements, const StateVectors& state) {
      slices.clear();
      append_slices(unit, elements.shifted(sharding_.held(unit).begin), state, slices);
      streams_.traced(updater, {lane, "update unit", unit}, [&] {
        for (const StateSlice& slice : slices) {
          const int index = slice.parameter;
          const Parameter& parameter = sharding_.layout->parameters()[index];
          if (parameter.masked || has_gradient_[index] == '0') continue;
          updater.run(adamw_operation(
              slice, by_parameter[index], update - counts_.missed[index], clipping,
              random_key(sharding_.options.seed, RandomPurpose::rounding, update, parameter.info.name)));
        }
      });
    });
    weights_.publish(updater, unit);
  }
  if (&updater == &stream()) state_.end_update();
  for (size_t index = 0; index < has_gradient_.size(); ++index) {
    if (has_gradient_[index] == '0') ++counts_.missed[index];
  }
  discard_gradients();
}

}  // namespace zrun
