// Tiles and joined matmuls reorganize a decoder's work, and must leave its loss and gradients as they are.

#include <map>

#include "core/json.h"
#include "core/lora_names.h"
#include "model/hf_config.h"
#include "runtime/session/state_transfer.h"
#include "test/support/checks.h"
#include "test/support/replica.h"
#include "test/support/uneven_device.h"

namespace zrun::test::blocks {
namespace {

using Tensors = std::map<std::string, std::vector<float>>;

struct Outcome {
  double loss = 0;
  Tensors weights;
  Tensors gradients;
};

// Every size is a multiple of the layout's alignment, so that weights, biases and adapters of rank 16 join.
DecoderSpec spec_of(const std::string& family, int64_t vocabulary = 11) {
  const Json config{{"model_type", family},     {"vocab_size", vocabulary}, {"hidden_size", 16},
                    {"intermediate_size", 256}, {"num_hidden_layers", 2},   {"num_attention_heads", 8},
                    {"num_key_value_heads", 4}, {"head_dim", 64},           {"mlp_bias", true},
                    {"attention_bias", true}};
  return parse_hf_config({config, "config.json"});
}

// One pass in fp32 over three samples of this length. A weight is random by its name, unless it is given.
Outcome train(const DecoderSpec& spec, DecoderOptions options, const Tensors& given = {},
              int32_t length = 7) {
  options.samples = 3;
  options.longest_sample = length + 2;
  const DecoderParameters parameters(spec);
  UnevenDevice device(1, StreamRole::to_host);
  const auto alone = make_single_rank_communicator();
  Replica replica(spec, parameters, {{}, options}, device, *alone);
  Engine& engine = replica.engine;

  Outcome outcome;
  const auto read = [&](const Tensor& vector) {
    std::vector<float> values(vector.elements());
    engine.stream().download(vector, std::as_writable_bytes(std::span(values)));
    return values;
  };
  for (const bool frozen : {false, true}) {
    for (const StateSlice& slice : frozen ? engine.frozen_slices() : engine.held_slices()) {
      const std::string& name = parameters.layout.parameter({frozen, slice.parameter}).info.name;
      engine.stream().run(
          op::RandomNormal{slice.weights, 0.1F, random_key(1, RandomPurpose::initial_weights, 0, name)});
      if (given.contains(name)) {
        engine.stream().upload(std::as_bytes(std::span(given.at(name))), slice.weights);
      }
      outcome.weights[name] = read(slice.weights);
    }
  }
  MicroBatch batch;
  for (int32_t sample = 0; sample < 3; ++sample) {
    std::vector<int32_t> tokens(length);
    for (int32_t i = 0; i < length; ++i) tokens[i] = ((i * i) + sample) % 11;
    batch.add_sample(tokens, tokens);
  }
  const auto compute = [&](Round& round) { replica.decoder.train(round, batch, 1, 5); };
  outcome.loss = engine.accumulate_gradients({1, replica.decoder.training_order(), compute}).loss_sum();
  for (const StateSlice& slice : engine.held_slices()) {
    outcome.gradients[parameters.layout.parameters()[slice.parameter].info.name] = read(slice.gradient);
  }
  engine.finish();
  return outcome;
}

// The floor covers a key's bias, whose true gradient is almost zero.
void check_close(const std::vector<float>& got, const std::vector<float>& want) {
  REQUIRE(got.size() == want.size());
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    error += std::pow(got[i] - want[i], 2);
    size += std::pow(want[i], 2);
  }
  CHECK(size > 0);
  CHECK(std::sqrt(error) <= (1e-5 * std::sqrt(size)) + 1e-7);
}

// Compares the gradients that `got` has.
void check_agree(const Outcome& got, const Outcome& want) {
  CHECK_THAT(got.loss, WithinRel(want.loss, 1e-6));
  REQUIRE(!got.gradients.empty());
  for (const auto& [name, gradient] : got.gradients) {
    CAPTURE(name);
    check_close(gradient, want.gradients.at(name));
  }
}

std::vector<size_t> matmuls_of_groups(const DecoderSpec& spec) {
  const DecoderParameters parameters(spec);
  std::vector<size_t> counts;
  for (const BlockLinears& linears : parameters.layers.front().linears) {
    counts.push_back(linears.group.runs().size());
  }
  return counts;
}

TEST_CASE("tiles change only the rounding, in every family and with every adapter's mask", "[blocks]") {
  DecoderSpec spec = spec_of(GENERATE("llama", "qwen3", "olmo2"));
  if (const double dropout = GENERATE(-1.0, 0.0, 0.3); dropout >= 0) {
    spec.lora = {.rank = 16, .scale = 0.5, .dropout = dropout, .targets_all = true, .targets = {"lm_head"}};
  }
  const Outcome want = train(spec, {});
  CHECK(train(spec, {.recompute = true}).gradients == want.gradients);
  CHECK(train(spec, {.tiling = {true, 1}}).gradients == want.gradients);
  const Outcome tiled = train(spec, {.tiling = {true, 5}});  // Five tiles of 4 tokens, and one of 1.
  check_agree(tiled, want);
  CHECK(tiled.gradients != want.gradients);
  CHECK(train(spec, {.recompute = true, .offloads_inputs = true, .tiling = {true, 5}}).gradients ==
        tiled.gradients);
}

TEST_CASE("tiles work with any norms and scale around any body, in any order", "[blocks]") {
  const bool before = GENERATE(false, true);
  const bool after = GENERATE(false, true);
  const float scale = GENERATE(1.0F, 0.5F);
  DecoderSpec spec = spec_of("llama");
  for (LayerSpec& layer : spec.layers) {
    layer = {layer[1], layer[0], {.body = LinearSpec{"linear"}}};
    if (&layer == &spec.layers.front()) std::swap(layer[1], layer[2]);
    for (int number = 0; BlockSpec& block : layer) {
      const auto norm_if = [&](bool wanted) {
        return wanted ? std::optional(NormSpec{fmt::format("norm_{}", number++), 1e-6F}) : std::nullopt;
      };
      block = {norm_if(before), block.body, norm_if(after), scale};
    }
  }
  CAPTURE(before, after, scale);
  check_agree(train(spec, {.recompute = GENERATE(false, true), .tiling = {true, 2}}), train(spec, {}));
}

TEST_CASE("a frozen layer splits a joined matmul, and the other gradients stay the same", "[blocks]") {
  const DecoderSpec joined = spec_of("llama");
  CHECK(matmuls_of_groups(joined) == std::vector<size_t>{1, 1, 1, 1});
  const auto [frozen, counts] = GENERATE(table<std::string, std::vector<size_t>>(
      {{"k_proj.weight", {3, 1, 1, 1}}, {"v_proj.bias", {2, 1, 1, 1}}, {"gate_proj", {1, 1, 2, 1}}}));
  DecoderSpec split = joined;
  for (const TensorInfo& tensor : DecoderParameters(joined).layout.tensors()) {
    if (tensor.name.find(frozen) == std::string::npos) split.unfrozen[tensor.name] = {};
  }
  CHECK(matmuls_of_groups(split) == counts);
  check_agree(train(split, {}), train(joined, {}));
}

// Returns op(a) op(b) * factor + addend, which is [rows, columns].
std::vector<float> product(const std::vector<float>& a, const std::vector<float>& b, int64_t rows,
                           int64_t columns, Transpose transpose, double factor,
                           std::vector<float> addend = {}) {
  const int64_t depth = std::ssize(a) / rows;
  addend.resize(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int64_t row = i / columns;
    const int64_t column = i % columns;
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum += a[transpose == Transpose::a ? (k * rows) + row : (row * depth) + k] *
             b[transpose == Transpose::b ? (column * depth) + k : (k * columns) + column];
    }
    addend[i] += static_cast<float>(sum * factor);
  }
  return addend;
}

TEST_CASE("stacked adapters compute what their merged weights do", "[blocks]") {
  const DecoderSpec plain = spec_of("llama");
  DecoderSpec adapted = plain;
  const int64_t rank = GENERATE(16, 3);  // The A matrices of rank 3 have padding between them.
  constexpr double scale = 0.5;
  adapted.lora = {.rank = rank, .scale = scale, .targets = {"q_proj", "v_proj", "up_proj"}};
  adapted.lora->targets_all = GENERATE(false, true);
  const Outcome got = train(adapted, {.recompute = true});

  std::vector<LinearLayer> layers = DecoderParameters(adapted).linear_layers;
  std::erase_if(layers, [](const LinearLayer& layer) { return !layer.adapter; });
  REQUIRE(got.gradients.size() == 2 * layers.size());
  Tensors merged;
  for (const LinearLayer& layer : layers) {
    merged[layer.name + ".weight"] = product(
        got.weights.at(lora_b_name(layer.name)), got.weights.at(lora_a_name(layer.name)), layer.out_features,
        layer.in_features, Transpose::neither, scale, got.weights.at(layer.name + ".weight"));
  }
  const Outcome want = train(plain, {}, merged);
  CHECK_THAT(got.loss, WithinRel(want.loss, 1e-6));
  for (const LinearLayer& layer : layers) {
    CAPTURE(layer.name);
    const std::string a = lora_a_name(layer.name);
    const std::string b = lora_b_name(layer.name);
    const std::vector<float>& d_weight = want.gradients.at(layer.name + ".weight");
    check_close(got.gradients.at(a),
                product(got.weights.at(b), d_weight, rank, layer.in_features, Transpose::a, scale));
    check_close(got.gradients.at(b),
                product(d_weight, got.weights.at(a), layer.out_features, rank, Transpose::b, scale));
  }
}

TEST_CASE("tiles are powers of two, and at least as many as were asked for", "[blocks]") {
  for (const int64_t tokens : {1, 2, 7, 1000, 4096, 131'073}) {
    CHECK(Tiling{}.rows(DeviceKind::cuda, tokens) == tokens);
    CHECK(Tiling{true}.rows(DeviceKind::cuda, tokens) == std::min<int64_t>(tokens, 4096));
    for (const int64_t tiles : {2, 3, 16}) {
      const int64_t rows = Tiling{true, tiles}.rows(DeviceKind::cpu, tokens);
      CHECK(std::has_single_bit<uint64_t>(rows));
      CHECK(rows <= ceil_div(tokens, tiles));
      CHECK(2 * rows > ceil_div(tokens, tiles));
    }
  }
}

}  // namespace
}  // namespace zrun::test::blocks
