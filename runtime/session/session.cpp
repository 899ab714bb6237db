#include "runtime/session/session.h"

#include "comm/every_rank.h"
#include "core/random.h"
#include "runtime/session/shared_lists.h"
#include "runtime/session/state_transfer.h"

namespace zrun {
namespace {

Arena allocate_for_decoder(const Hardware& hardware, const BaseModel& model, const ReplicaOptions& options) {
  hardware.check_matmuls(model.spec, model.parameters, options.decoder);
  return {hardware.device(),
          plan_memory(model.spec, model.parameters, options, hardware.job().rank(), hardware.job().ranks()),
          hardware.shared_memory()};
}

Arena allocate_for_engine(const Hardware& hardware, const ModelLayout& layout, const EngineOptions& options) {
  Arena counting;
  const Engine::Buffers buffers(counting, {&layout, options, hardware.job().rank(), hardware.job().ranks()});
  return {hardware.device(), counting.taken()};
}

// A rank without a micro-batch in this round gets an empty one, and still makes the round's collective calls.
MicroBatch own_micro_batch(const Objective& objective, const Round& round, int64_t first) {
  const std::optional<int64_t> index = round.micro_batch();
  return index ? objective.micro_batch(first + *index) : MicroBatch{};
}

}  // namespace

MemoryPlan plan_memory(const DecoderSpec& spec, const DecoderParameters& parameters,
                       const ReplicaOptions& options, int rank, int ranks) {
  Arena counting;
  const Engine::Buffers engine(counting, {&parameters.layout, options.engine, rank, ranks});
  const Activations decoder(counting, spec, parameters, options.decoder);
  return counting.taken();
}

op::TokenFilter token_filter(double temperature, int64_t top_k, double top_p) {
  // This inverse temperature leaves weight on the largest logits alone.
  constexpr float sharpest = std::numeric_limits<float>::max();
  if (temperature == 0) return {sharpest};
  return {static_cast<float>(std::min<double>(1 / temperature, sharpest)), top_k,
          std::max(static_cast<float>(top_p), std::numeric_limits<float>::min())};
}

Session::Session(const Hardware& hardware, const BaseModel& model, const ReplicaOptions& options,
                 Trace* trace)
    : hardware_(hardware),
      arena_(allocate_for_decoder(hardware, model, options)),
      engine_(hardware.device(), hardware.communicator(), model.parameters.layout, options.engine, arena_,
              trace),
      decoder_(std::in_place, engine_.streams(), model.spec, model.parameters,
               Activations(arena_, model.spec, model.parameters, options.decoder)) {}

Session::Session(const Hardware& hardware, const ModelLayout& layout, const EngineOptions& options)
    : hardware_(hardware),
      arena_(allocate_for_engine(hardware, layout, options)),
      engine_(hardware.device(), hardware.communicator(), layout, options, arena_) {}

const Decoder& Session::decoder() const {
  if (!decoder_) break_rule("a session with a decoder");
  return *decoder_;
}

uint64_t Session::step_key(RandomPurpose purpose) const {
  return random_key(engine_.sharding().options.seed, purpose, steps_ + 1);
}

void Session::read_checkpoint(SavedState& checkpoint) {
  load_checkpoint(engine_, checkpoint);
  steps_ = checkpoint.manifest().progress().step();
  samplings_ = checkpoint.manifest().progress().samplings();
}

void Session::open(const WeightSource& source) {
  on_every_rank(hardware_.job(), [&] {
    if (source.checkpoint) {
      read_checkpoint(*source.checkpoint);
    } else if (source.model) {
      load_weights(engine_, *source.model);
    } else {
      draw_weights(engine_, engine_.sharding().options.seed);
      if (source.base) copy_from_base(engine_, *source.base);
    }
    if (source.base) load_base(engine_, *source.base);
    engine_.finish();
  });
  engine_.publish_weights();
  engine_.finish();  // The caller may still refuse the run, and no collective may be under way then.
}

void Session::load(SavedState& checkpoint) {
  engine_.discard_gradients();
  engine_.reclaim_weights();
  engine_.finish();
  on_every_rank(hardware_.job(), [&] { read_checkpoint(checkpoint); });
  engine_.publish_weights();
}

void Session::load_trained_weights(SavedState& checkpoint) {
  engine_.reclaim_weights();
  engine_.finish();
  on_every_rank(hardware_.job(), [&] { load_weights(engine_, checkpoint); });
  engine_.publish_weights();
  engine_.finish();
}

std::vector<float> Session::forward(const Objective& objective, Range micro_batches) {
  const auto evaluate = [&](Round& round) {
    decoder().evaluate(round, own_micro_batch(objective, round, micro_batches.begin));
  };
  return engine_.evaluate({micro_batches.size(), decoder().evaluation_order(), evaluate}).loss_sums;
}

std::vector<std::vector<float>> Session::log_probs(const Objective& objective) {
  std::vector<std::vector<float>> values(objective.micro_batches());
  for_each_chunk({0, objective.micro_batches()}, pass_capacity(), [&](Range part) {
    const auto score = [&](Round& round) {
      std::vector<float> own = decoder().target_losses(round, own_micro_batch(objective, round, part.begin));
      for (float& value : own) value = -value;
      if (const std::optional<int64_t> index = round.micro_batch()) {
        values[part.begin + *index] = std::move(own);
      }
    };
    engine_.run_forward({part.size(), decoder().evaluation_order(), score});
  });
  share_lists(values, hardware_.job());
  return values;
}

PassResult Session::forward_backward(const Objective& objective) {
  const auto train = [&](Round& round) {
    decoder().train(round, own_micro_batch(objective, round, 0), objective.scale(),
                    step_key(RandomPurpose::dropout));
  };
  return engine_.accumulate_gradients({objective.micro_batches(), decoder().training_order(), train,
                                       step_key(RandomPurpose::gradient_rounding)});
}

void Session::backward(const Objective& objective) {
  for_each_chunk({0, objective.micro_batches()}, pass_capacity(), [&](Range part) {
    const auto train = [&](Round& round) {
      decoder().train(round, own_micro_batch(objective, round, part.begin), objective.scale());
    };
    engine_.add_gradients({part.size(), decoder().training_order(), train});
  });
}

void Session::step(std::span<const AdamW> by_parameter, double norm_limit) {
  engine_.apply(by_parameter, norm_limit);
  ++steps_;
}

void Session::skip_step() {
  engine_.discard_gradients();
  ++steps_;
}

std::vector<std::vector<int32_t>> Session::sample(SamplingRequest request) {
  JobControl& job = hardware_.job();
  if (request.is_random) {
    request.settings.random_key = extend_key(
        random_key(engine_.sharding().options.seed, RandomPurpose::sampling, steps_), samplings_++);
  }
  // In stage 3 every forward pass gathers weights, so a rank that has finished must keep taking part.
  const auto is_needed = [&](bool has_work) {
    if (!engine_.sharding().shards_weights()) return has_work;
    return std::ranges::count(job.exchange(has_work ? "more" : ""), "more") > 0;
  };
  const auto draw = [&](const SamplingStep& step) {
    std::vector<int32_t> tokens;
    engine_.run_forward({job.ranks(), decoder().evaluation_order(),
                         [&](Round& round) { tokens = decoder().draw_tokens(round, step, request.filter); }});
    return tokens;
  };

  // Rank r of W takes the batches r, r + W and so on.
  const int64_t size = request.batch_size;
  const int64_t count = std::ssize(request.prompts);
  std::vector<std::vector<int32_t>> responses(count);
  for (int64_t first = job.rank() * size; first < count; first += job.ranks() * size) {
    Sampler sampler(request.prompts.subspan(first, std::min(size, count - first)), first, request.settings);
    while (!sampler.done() && is_needed(true)) {
      sampler.accept(draw(sampler.next_step()));
      if (request.on_tokens) request.on_tokens(sampler.responses());
    }
    std::ranges::copy(sampler.responses(), responses.begin() + first);
  }
  while (is_needed(false)) draw({});
  share_lists(responses, job);
  return responses;
}

RankState Session::state_view() {
  if (!save_stream_) {
    save_stream_ = hardware_.device().make_stream(StreamRole::communication);
    updated_ = hardware_.device().make_event();
  }
  RankState state = owned_state(engine_, *save_stream_);  // It orders compute after an update under way.
  engine_.stream().record(*updated_);
  save_stream_->wait(*updated_);
  return state;
}

proto::Manifest Session::describe_state() const {
  proto::Manifest manifest = describe_engine(engine_);
  manifest.mutable_progress()->set_step(steps_);
  manifest.mutable_progress()->set_samplings(samplings_);
  return manifest;
}

}  // namespace zrun
