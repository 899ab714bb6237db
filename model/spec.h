#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "core/numbers.h"

// A decoder-only transformer as plain values. A file in families/ makes these from a config.json, and the
// files in blocks/ compute them. A `name` is a module's name in transformers, relative to its layer.
namespace zrun {

struct NormSpec {
  std::string name;
  float epsilon = 0;
};

// As the body of a block, it maps hidden_size to hidden_size.
struct LinearSpec {
  std::string name;
  bool bias = false;
};

struct RopeSpec {
  struct Llama3Bands {
    double low_frequency_factor;
    double high_frequency_factor;
    double original_length;

    bool operator==(const Llama3Bands&) const = default;
  };

  double theta = 10000;
  double factor = 1;                 // Divides the frequencies.
  std::optional<Llama3Bands> bands;  // If set, `factor` applies to the low frequencies only.

  bool operator==(const RopeSpec&) const = default;
};

struct AttentionSpec {
  struct QueryKeyNorms {
    NormSpec query;
    NormSpec key;
    bool per_head = true;  // If false, all heads of a token are normalized together.
  };

  LinearSpec query;
  LinearSpec key;
  LinearSpec value;
  LinearSpec output;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  float scale = 0;     // Multiplies the scores before the softmax.
  int64_t window = 0;  // 0 for full attention.
  RopeSpec rope;
  std::optional<QueryKeyNorms> norms;
};

// down(silu(gate(x)) * up(x))
struct GatedMlpSpec {
  LinearSpec gate;
  LinearSpec up;
  LinearSpec down;
  int64_t intermediate_size = 0;
};

using BodySpec = std::variant<AttentionSpec, GatedMlpSpec, LinearSpec>;

// x + scale * norm_after(body(norm_before(x)))
struct BlockSpec {
  std::optional<NormSpec> norm_before;
  BodySpec body;
  std::optional<NormSpec> norm_after;
  float scale = 1;
};

// A layer without blocks passes its input through.
using LayerSpec = std::vector<BlockSpec>;

// Low-rank adapters on the targeted linear layers. The model's own parameters are then frozen.
struct LoraSpec {
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  double b_learning_rate_factor = 1;  // LoRA+
  bool targets_all = false;
  std::vector<std::string> targets;  // Module names, or their trailing components.
  std::vector<std::string> saved;    // PEFT's modules_to_save: the adapter holds trained copies of these.
  // PEFT's trainable_token_indices, by the end of a module's name. An empty name is the embedding.
  std::map<std::string, std::vector<int64_t>> token_rows;
};

// How the frozen weights of the layers' linear layers are stored.
struct QuantizationSpec {
  DType type = DType::nf4;
  std::set<std::string> skipped;  // Modules that stay unquantized.
};

// NEFTune: uniform noise on the embeddings in training, of at most alpha / sqrt(length * hidden_size).
struct EmbeddingNoise {
  double alpha = 0;
  int64_t length = 0;  // 0 for that of the micro-batch's longest sample.
};

struct DecoderSpec {
  // Calls visit(const Body&) on every body of that type, in order.
  template <class Body, class Visit>
  void for_each_body(const Visit& visit) const {
    for (const LayerSpec& layer : layers) {
      for (const BlockSpec& block : layer) {
        if (const auto* body = std::get_if<Body>(&block.body)) visit(*body);
      }
    }
  }

  int64_t vocabulary = 0;
  int64_t hidden_size = 0;
  std::string embedding_name;
  std::string layers_name;  // Layer 3's modules are named LAYERS_NAME.3.NAME.
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  std::string head_name;
  bool tied_embedding = false;
  int64_t padding_token = -1;  // Its embedding starts at zero, and gets no gradient from the look-up.
  float initial_deviation = 0;
  std::optional<LoraSpec> lora;
  std::optional<QuantizationSpec> quantization;
  // If there are any, only these tensors are trained, each without the given rows.
  std::map<std::string, std::vector<Range>> unfrozen;
  EmbeddingNoise noise;
};

}  // namespace zrun
