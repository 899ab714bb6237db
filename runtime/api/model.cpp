// Making a Model, and its tokenizer.

#include "checkpoint/model_files.h"
#include "comm/every_rank.h"
#include "data/tokenizer/tokenizer_folder.h"
#include "runtime/api/arguments.h"
#include "runtime/api/model_arguments.h"
#include "runtime/session/inputs/model_origin.h"
#include "runtime/session/inputs/tokenizer_companions.h"
#include "runtime/session/inputs/weight_source.h"
#include "runtime/session/state_transfer.h"

namespace zrun {
namespace {

ReplicaOptions replica_options_for(const ModelOptions& options, std::optional<int> gpu) {
  constexpr int64_t micro_batches_in_pass = 256;  // A call with more makes several passes.
  EngineOptions engine = engine_options_for(options.optimizer, gpu);
  engine.micro_batches = micro_batches_in_pass;
  const int64_t samples =
      std::max(options.micro_batch_size, ceil_div(options.sampling_batch_size, options.sequence_len));
  return {engine,
          {.type = engine.weight_type,
           .samples = samples,
           .longest_sample = options.sequence_len,
           .recompute = options.gradient_checkpointing,
           .device = engine.device,
           .packed_samples = samples * options.sequence_len,
           .weighs_targets = true,
           .sampled_sequences = options.sampling_batch_size}};
}

std::unique_ptr<detail::ModelState> start_model(detail::JobState& job, const Path& base_model,
                                                const ModelOptions& options) {
  Communicator& ranks = *job.communicator;
  job.end_turn();
  on_every_rank(ranks, [&] { require_model_options(options); });
  const std::optional<int> gpu = gpu_for(options.optimizer, job);
  const ReplicaOptions sizes = replica_options_for(options, gpu);

  auto model = std::make_unique<detail::ModelState>();
  model->options = options;
  Feedback feedback = job.make_feedback();
  const ModelOrigin origin = ModelOrigin::find(base_model, ranks, feedback);
  on_every_rank(ranks, [&] {
    model->base = std::make_unique<BaseModel>(origin.folder(), sizes.engine.weight_type);
    model->base->allow_positions(options.sequence_len, job.notify);
    adapt_tokenizer_files(origin.folder(), model->base->companion_files);
    model->stop_tokens = stop_token_ids({origin.folder(), &model->base->companion_files});
  });
  BaseModel& base = *model->base;
  require_same_model(base.parameters.layout, sizes.engine,
                     fmt::format("{} {} {} {} {}", options.sequence_len, options.micro_batch_size,
                                 options.sampling_batch_size, options.reinit_weights,
                                 base.companion_files.at(std::string(config_name))),
                     ranks);
  std::optional<WeightFiles> weights;
  if (!options.reinit_weights) {
    origin.fetch_weights(ranks, feedback);
    weights = open_weights_and_settle_head(base, ranks, job.notify);
  }

  const Sharding sharding{&base.parameters.layout, sizes.engine, ranks.rank(), ranks.ranks()};
  model->hardware = std::make_unique<Hardware>(HardwareOptions{.collectives = collective_calls(sharding),
                                                               .threads = options.optimizer.threads,
                                                               .timeout = job.timeout,
                                                               .decoder = &base.spec,
                                                               .decoder_type = sizes.decoder.type},
                                               gpu, ranks, job.notify);
  on_every_rank(ranks, [&] {
    constexpr std::string_view advice =
        "lower sequence_len, micro_batch_size or sampling_batch_size, or use gradient_checkpointing, more "
        "ranks or a higher stage";
    allocate_with_advice(advice, [&] {
      model->hardware->check_matmuls(base.spec, base.parameters, sizes.decoder);
      model->replica = std::make_unique<Replica>(base.spec, base.parameters, sizes, model->hardware->device(),
                                                 model->hardware->communicator());
    });
    const Engine& engine = model->replica->engine;
    if (weights) {
      load_weights(engine, *weights);
    } else {
      draw_weights(engine, options.optimizer.seed);
    }
    engine.finish();
  });

  auto state = std::make_unique<detail::OptimizerState>(model->replica->engine);
  state->join(job);
  state->memory = model->replica->arena;
  state->gpu = gpu;
  state->companion_files = base.companion_files;
  model->optimizer = std::make_unique<Optimizer>(std::move(state));
  model->optimizer->state().enter().publish_weights();
  model->optimizer->use_stream(nullptr);
  return model;
}

Tokenizer& tokenizer_of(detail::ModelState& model) {
  if (!model.tokenizer) model.tokenizer.emplace(TokenizerFiles::read(model.base->folder));
  return *model.tokenizer;
}

}  // namespace

Model::Model(Job& job, const Path& base_model, const ModelOptions& options)
    : state_(start_model(job.state(), base_model, options)) {}

Model::~Model() = default;

Optimizer& Model::optimizer() const { return *state_->optimizer; }

Tokens Model::encode(std::string_view text, bool add_special_tokens) const {
  if (const std::optional<size_t> offset = find_invalid_utf8(text)) {
    throw InputError("{} is not UTF-8 at byte {}; convert it", in_quotes(text), *offset);
  }
  Tokenizer& tokenizer = tokenizer_of(*state_);
  Tokens tokens = add_special_tokens ? tokenizer.prefix() : Tokens{};
  tokenizer.encode(text, tokens);
  if (add_special_tokens) tokens.insert(tokens.end(), tokenizer.suffix().begin(), tokenizer.suffix().end());
  return tokens;
}

std::string Model::decode(const Tokens& tokens) const {
  const Tokenizer& tokenizer = tokenizer_of(*state_);
  std::string text;
  for (const int32_t token : tokens) text += tokenizer.spelling(token);
  return text;
}

}  // namespace zrun
