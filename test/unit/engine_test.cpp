// The engine and the decoder together, with ranks as threads on a device that exposes missing waits.

#include <map>

#include "core/json.h"
#include "model/hf_config.h"
#include "runtime/session/inputs/base_model.h"
#include "runtime/session/state_transfer.h"
#include "test/support/checks.h"
#include "test/support/ranks.h"
#include "test/support/replica.h"
#include "test/support/scratch_folder.h"
#include "test/support/uneven_device.h"

namespace zrun::test {
namespace {

constexpr int64_t row_tokens = 24;

// A golden batch, one row to a micro-batch, cut into the samples of its packed_position_ids.
std::vector<MicroBatch> read_packed_rows(const Path& folder) {
  const Path path = folder / "expected.safetensors";
  const auto file = local_files().open(path, OpenMode::read);
  const auto read = [&](const std::string& name) {
    const Range bytes = read_safetensors_header(*file, path).at(name).bytes;
    std::vector<int64_t> values(bytes.size() / sizeof(int64_t));
    file->read_at(bytes.begin, std::as_writable_bytes(std::span(values)));
    return std::vector<int32_t>(values.begin(), values.end());
  };
  const std::vector<int32_t> tokens = read("input_ids");
  const std::vector<int32_t> labels = read("labels");
  const std::vector<int32_t> positions = read("packed_position_ids");
  std::vector<MicroBatch> rows(tokens.size() / row_tokens);
  for (size_t begin = 0, end = 1; begin < tokens.size(); ++end) {
    if (end < tokens.size() && positions[end] != 0) continue;
    rows[begin / row_tokens].add_sample(std::span(tokens).subspan(begin, end - begin),
                                        std::span(labels).subspan(begin, end - begin));
    begin = end;
  }
  std::erase_if(rows, [](const MicroBatch& row) { return row.targets.empty(); });
  return rows;
}

struct Variant {
  int ranks = 1;
  int stage = 2;
  Reduction reduction = Reduction::ordered;
  StreamRole slow_stream = StreamRole::compute;
  bool recompute = false;
  bool offload = false;
  DType state_type = DType::f32;
  DType gradient_type = DType::f32;
};

// The loss and the gradient norm of each of three steps, then an evaluation's loss, as each rank saw them.
std::vector<std::vector<double>> train_three_steps(const Path& folder, const Variant& variant) {
  const BaseModel model(folder, DType::f32);
  const std::vector<MicroBatch> rows = read_packed_rows(folder);
  double targets = 0;
  for (const MicroBatch& row : rows) targets += static_cast<double>(row.targets.size());
  const ReplicaOptions options{
      {variant.stage, variant.reduction, DType::f32, variant.state_type, std::ssize(rows), DeviceKind::cpu,
       variant.gradient_type, variant.offload},
      {DType::f32, row_tokens, row_tokens, variant.recompute, DeviceKind::cpu, variant.offload}};

  return on_ranks(variant.ranks, [&](Communicator& communicator) {
    UnevenDevice device(1, variant.slow_stream);
    Replica replica(model.spec, model.parameters, options, device, communicator);
    expect(replica.arena.taken() ==
               plan_memory(model.spec, model.parameters, options, communicator.rank(), variant.ranks),
           "the planned memory");
    load_weights(replica.engine, model.open_weights());
    replica.engine.publish_weights();
    const auto micro_batch_of = [&](const Round& round) {
      return round.micro_batch() ? rows[*round.micro_batch()] : MicroBatch{};
    };
    const auto train = [&](Round& round) {
      replica.decoder.train(round, micro_batch_of(round), static_cast<float>(1 / targets));
    };
    const Pass pass{std::ssize(rows), replica.decoder.training_order(), train};
    std::vector<double> figures;
    for (int64_t step = 1; step <= 3; ++step) {
      const PassResult result = replica.engine.accumulate_gradients(pass);
      replica.engine.apply(AdamWSettings().by_parameter(model.parameters.layout, 2e-3), 1);
      figures.insert(figures.end(), {result.loss_sum() / targets, result.gradient_norm});
    }
    const auto evaluate = [&](Round& round) { replica.decoder.evaluate(round, micro_batch_of(round)); };
    figures.push_back(
        replica.engine.evaluate({std::ssize(rows), replica.decoder.evaluation_order(), evaluate}).loss_sum());
    replica.engine.finish();
    return figures;
  });
}

TEST_CASE("samples in one micro-batch do not see each other", "[engine]") {
  const Path folder = source_path("test/fixtures/models") /
                      GENERATE("llama", "llama-tied", "qwen2", "qwen3", "mistral", "olmo2");
  const Json want = read_json_object(folder / "expected.json", mebi)["packed"];
  const std::vector<double> got = train_three_steps(folder, {})[0];
  CHECK_THAT(got[0], WithinRel(want["loss"].get<double>(), 1e-5));
  CHECK_THAT(got[1], WithinRel(want["grad_norm"].get<double>(), 1e-4));
}

TEST_CASE("results do not depend on ranks, stage or which stream lags", "[engine]") {
  const Path folder = source_path("test/fixtures/models") / GENERATE("llama-tied", "olmo2");
  static std::map<Path, std::vector<double>> references;
  if (!references.contains(folder)) references[folder] = train_three_steps(folder, {})[0];
  const std::vector<double>& want = references[folder];

  const auto [stage, reduction] = GENERATE(table<int, Reduction>({{0, Reduction::native},
                                                                  {1, Reduction::native},
                                                                  {2, Reduction::native},
                                                                  {3, Reduction::native},
                                                                  {2, Reduction::ordered},
                                                                  {3, Reduction::ordered}}));
  // With 11 ranks, some have no micro-batch at all and own nothing of any unit.
  const int ranks = GENERATE(2, 11);
  const StreamRole slow_stream = GENERATE(StreamRole::compute, StreamRole::communication);
  CAPTURE(folder, stage, reduction, ranks, slow_stream);
  const auto by_rank = train_three_steps(folder, {ranks, stage, reduction, slow_stream, ranks == 2});
  CHECK(by_rank == std::vector(ranks, by_rank[0]));
  const double limit = reduction == Reduction::ordered ? 0 : 1e-5;
  for (size_t i = 0; i < want.size(); ++i) CHECK(std::abs((by_rank[0][i] / want[i]) - 1) <= limit);
}

TEST_CASE("offloading changes no bit, whichever stream lags", "[engine]") {
  const Path folder = source_path("test/fixtures/models/olmo2");
  const DType state_type = GENERATE(DType::f32, DType::int8);
  const int stage = GENERATE(0, 3);
  Variant variant{.ranks = 2, .stage = stage, .recompute = stage == 3, .state_type = state_type};
  const auto want = train_three_steps(folder, variant);
  variant.offload = true;
  for (const StreamRole role : {StreamRole::compute, StreamRole::to_device, StreamRole::to_host}) {
    variant.slow_stream = role;
    CAPTURE(state_type, stage, role);
    CHECK(train_three_steps(folder, variant) == want);
  }
}

TEST_CASE("bf16 gradients are close in every stage, and the same in the ordered reduction", "[engine]") {
  const Path folder = source_path("test/fixtures/models") / GENERATE("llama-tied", "olmo2");
  const std::vector<double> exact = train_three_steps(folder, {})[0];
  const std::vector<double> alone = train_three_steps(folder, {.gradient_type = DType::bf16})[0];
  CHECK(alone != exact);
  using enum Reduction;
  using enum StreamRole;
  // Ranks, stage, reduction, and the stream that is held back.
  const std::vector<Variant> variants{
      {1, 0, native, compute},        {1, 1, native, communication},   {1, 2, native, communication},
      {1, 3, native, communication},  {1, 2, ordered, communication},  {1, 3, ordered, compute},
      {4, 0, native, communication},  {4, 1, native, communication},   {4, 2, native, communication},
      {4, 3, native, communication},  {4, 2, ordered, compute},        {4, 3, ordered, communication},
      {11, 0, native, communication}, {11, 1, native, communication},  {11, 2, native, communication},
      {11, 3, native, compute},       {11, 2, ordered, communication}, {11, 3, ordered, communication}};
  for (Variant variant : variants) {
    variant.gradient_type = DType::bf16;
    CAPTURE(folder, variant.ranks, variant.stage, variant.reduction);
    const auto by_rank = train_three_steps(folder, variant);
    CHECK(by_rank == std::vector(variant.ranks, by_rank[0]));
    if (variant.reduction == Reduction::ordered) CHECK(by_rank[0] == alone);
    for (size_t i = 0; i < exact.size(); ++i) CHECK_THAT(by_rank[0][i], WithinRel(exact[i], 2e-3));
  }
}

DecoderSpec llama_spec(Json config) {
  config["model_type"] = "llama";
  return parse_hf_config({config, "config.json"});
}

TEST_CASE("every family refuses a value of the wrong type by its key", "[engine]") {
  const std::string family = GENERATE("llama", "qwen2", "qwen3", "mistral", "olmo2");
  const std::string key = GENERATE("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
                                   "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps",
                                   "rope_theta", "tie_word_embeddings", "initializer_range", "pad_token_id");
  Json config = read_json_object(source_path("test/fixtures/models") / family / "config.json", mebi);
  config[key] = "banana";
  CHECK_THAT(refusal_of([&] { parse_hf_config({config, "config.json"}); }), ContainsSubstring(key));
}

// A model with random weights on one CPU rank, whose memory a test can read and edit between passes.
struct EditableModel {
  EditableModel(DecoderSpec model_spec, bool recompute)
      : spec(std::move(model_spec)),
        parameters(spec),
        replica(spec, parameters, {{}, {DType::f32, 1, 5, recompute}}, device, *communicator),
        slices(replica.engine.held_slices()) {
    for (const StateSlice& slice : slices) {
      draw_initial_weights(replica.engine.stream(), parameters.layout.parameters()[slice.parameter], 1,
                           slice.elements, slice.weights);
    }
    batch.add_sample(std::vector{3, 1, 4, 1, 5}, std::vector{3, 1, 4, 1, 5});
    replica.engine.finish();
  }

  // Returns the loss, and leaves the gradients in `slices`.
  double train() {
    const auto compute = [&](Round& round) { replica.decoder.train(round, batch, 1); };
    return replica.engine.accumulate_gradients({1, replica.decoder.training_order(), compute}).loss_sum();
  }

  static std::span<float> floats(const Tensor& vector) {
    return {vector.row<float>(), static_cast<size_t>(vector.elements())};
  }

  DecoderSpec spec;
  DecoderParameters parameters;
  UnevenDevice device{1, StreamRole::to_host};
  std::unique_ptr<Communicator> communicator = make_single_rank_communicator();
  Replica replica;
  std::vector<StateSlice> slices;
  MicroBatch batch;
};

// Each layer has an MLP, a linear block and an attention, all with these norms and this scale.
DecoderSpec spec_with_blocks(bool norm_before, bool norm_after, float scale) {
  DecoderSpec spec = llama_spec({{"vocab_size", 7},
                                 {"hidden_size", 8},
                                 {"intermediate_size", 6},
                                 {"num_hidden_layers", 2},
                                 {"num_attention_heads", 2},
                                 {"initializer_range", 0.3}});
  for (LayerSpec& layer : spec.layers) {
    layer = {layer[1], {.body = LinearSpec{"linear"}}, layer[0]};
    for (size_t i = 0; i < layer.size(); ++i) {
      layer[i] = {.body = layer[i].body, .scale = scale};
      if (norm_before) layer[i].norm_before = {fmt::format("{}.before", i), 1e-6F};
      if (norm_after) layer[i].norm_after = {fmt::format("{}.after", i), 1e-6F};
    }
  }
  return spec;
}

TEST_CASE("gradients match finite differences with any norms and scale around a body", "[engine]") {
  const bool before = GENERATE(false, true);
  const bool after = GENERATE(false, true);
  const float scale = GENERATE(1.0F, 0.5F);
  const bool recompute = GENERATE(false, true);
  EditableModel model(spec_with_blocks(before, after, scale), recompute);
  for (const StateSlice& slice : model.slices) {
    CAPTURE(before, after, scale, recompute, model.parameters.layout.parameters()[slice.parameter].info.name);
    model.train();
    const std::span gradient = EditableModel::floats(slice.gradient);
    const auto steepest = std::ranges::max_element(gradient, {}, [](float x) { return std::abs(x); });
    const double slope = *steepest;
    float& weight = EditableModel::floats(slice.weights)[steepest - gradient.begin()];
    constexpr float step = 5e-4F;
    weight += step;
    const double above = model.train();
    weight -= 2 * step;
    const double below = model.train();
    weight += step;
    CHECK_THAT((above - below) / (2 * step),
               WithinRel(slope, 1e-2) || Catch::Matchers::WithinAbs(slope, 4e-3));
  }
}

TEST_CASE("a block's scale equals that factor on the last weight of its branch", "[engine]") {
  const bool after = GENERATE(false, true);
  EditableModel scaled(spec_with_blocks(true, after, 0.5F), false);
  EditableModel halved(spec_with_blocks(true, after, 1), false);
  CHECK(scaled.train() != halved.train());
  const std::vector<std::string> last_weights =
      after ? std::vector<std::string>{"after.weight"}
            : std::vector<std::string>{"down_proj.weight", "linear.weight", "o_proj.weight"};
  for (const StateSlice& slice : halved.slices) {
    const std::string& name = halved.parameters.layout.parameters()[slice.parameter].info.name;
    if (std::ranges::none_of(last_weights, [&](const auto& end) { return name.ends_with(end); })) continue;
    for (float& weight : EditableModel::floats(slice.weights)) weight /= 2;
  }
  CHECK_THAT(scaled.train(), WithinRel(halved.train(), 1e-6));
}

TEST_CASE("frozen segments of several types reach every rank, and have no optimizer state", "[engine]") {
  ModelLayout layout;
  std::vector<ParameterId> ids;
  for (int unit = 0; unit < 3; ++unit) {
    layout.add_unit(UnitKind::layer);
    for (const ParameterStorage& storage :
         {ParameterStorage{true, DType::int8}, {true}, {}, {true, DType::int8}}) {
      ids.push_back(layout.add_parameter("p", {20 + unit, block_elements}, {.storage = storage}));
    }
  }
  REQUIRE(layout.units()[0].segments.size() == 3);
  // Each element holds a small number that tells its parameter and row, and that every type stores exactly.
  const auto bytes_of_rows = [](ParameterId id, DType type, Range elements) {
    std::vector<float> values;
    for (int64_t i = elements.begin; i < elements.end; ++i) {
      const int64_t block = i / block_elements;
      values.push_back(static_cast<float>((id.index * int64_t{23}) + block));
    }
    std::vector<std::byte> bytes(stored_bytes(type, elements.size()));
    encode_floats(type, values, bytes);
    return bytes;
  };
  const EngineOptions options{.stage = GENERATE(0, 2, 3), .frozen_type = DType::bf16};
  const auto state_bytes = on_ranks(3, [&](Communicator& communicator) {
    UnevenDevice device(1, StreamRole::communication);
    Arena counting;
    const Engine::Buffers counted(counting, {&layout, options, communicator.rank(), communicator.ranks()});
    Arena arena(device, counting.taken());
    Engine engine(device, communicator, layout, options, arena);
    for (const bool frozen : {false, true}) {
      for (const StateSlice& slice : frozen ? engine.frozen_slices() : engine.held_slices()) {
        engine.stream().upload(bytes_of_rows({frozen, slice.parameter}, slice.weights.type, slice.elements),
                               slice.weights);
      }
    }
    engine.publish_weights();
    const std::vector order{0, 1, 2, 2, 1, 0};
    engine.run_forward({1, order, [&](Round& round) {
                          for (const int unit : order) {
                            const UnitWeights weights = round.borrow(unit);
                            for (const ParameterId id : std::span(ids).subspan(size_t{4} * unit, 4)) {
                              const Tensor view = layout.view(weights[layout.parameter(id).segment], id);
                              std::vector<std::byte> got(view.bytes());
                              round.stream().download(view, got);
                              expect(got == bytes_of_rows(id, view.type, {0, view.elements()}),
                                     "the weights");
                            }
                          }
                        }});
    engine.finish();
    return arena.taken().bytes(MemoryUse::optimizer_state);
  });
  const int64_t copies = options.stage == 0 ? 3 : 1;
  CHECK(std::reduce(state_bytes.begin(), state_bytes.end()) == copies * 8 * layout.grains() * grain_elements);
}

TEST_CASE("each stage shards one more kind of memory", "[engine]") {
  const DecoderSpec spec = llama_spec({{"vocab_size", 50'000},
                                       {"hidden_size", 2048},
                                       {"intermediate_size", 8192},
                                       {"num_hidden_layers", 16},
                                       {"num_attention_heads", 16},
                                       {"num_key_value_heads", 4}});
  const DecoderParameters parameters(spec);
  const int stage = GENERATE(0, 1, 2, 3);
  const MemoryPlan plan = plan_memory(
      spec, parameters, {{stage, Reduction::ordered, DType::bf16, DType::bf16}, {DType::bf16}}, 0, 5);
  const auto bytes_for_each_parameter = [&](MemoryUse use) {
    return static_cast<double>(plan.bytes(use)) / static_cast<double>(parameters.layout.parameter_count());
  };
  CHECK_THAT(bytes_for_each_parameter(MemoryUse::optimizer_state), WithinRel(stage >= 1 ? 0.8 : 4, 1e-3));
  CHECK_THAT(bytes_for_each_parameter(MemoryUse::gradients),
             WithinRel(std::array{4.0, 4.8, 0.8, 0.8}.at(stage), 1e-3));
  CHECK_THAT(bytes_for_each_parameter(MemoryUse::weights), WithinRel(stage == 3 ? 0.4 : 2, 1e-3));
}

}  // namespace
}  // namespace zrun::test
