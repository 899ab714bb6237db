#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/numbers.h"

namespace zrun {

enum class NormPlacement { before_sublayers, after_sublayers };
enum class QueryKeyNorm { none, each_head, all_heads };

// The attention or the MLP may be one square matrix instead, or missing with its norm. Its sizes are then 0.
enum class Sublayer { whole, linear, none };

struct LayerSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t mlp_width = 0;
  int64_t window = 0;  // 0 for full attention.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  QueryKeyNorm query_key_norm = QueryKeyNorm::none;
  NormPlacement norm_placement = NormPlacement::before_sublayers;
  Sublayer attention = Sublayer::whole;
  Sublayer mlp = Sublayer::whole;
};

struct RopeSpec {
  struct Llama3Bands {
    double low_frequency_factor;
    double high_frequency_factor;
    double original_length;
  };

  double theta = 10000;
  double factor = 1;                 // Divides the frequencies...
  std::optional<Llama3Bands> bands;  // ...all of them, or with this the low ones only.
};

// Low-rank adapters on some linear maps of the layers. They alone are trained.
struct LoraSpec {
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  double b_rate_factor = 1;  // LoRA+
  bool targets_all = false;
  std::vector<std::string> targets;  // Names of modules, or their last parts.
};

// A decoder-only transformer. Model families are values of this type.
struct DecoderSpec {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t head_size = 0;
  std::vector<LayerSpec> layers;
  RopeSpec rope;
  float norm_epsilon = 0;
  bool tied_embedding = false;
  int64_t padding_token = -1;  // Its embedding gets no gradient from the look-up.
  float initial_deviation = 0;
  std::optional<LoraSpec> lora;
};

}  // namespace zrun
