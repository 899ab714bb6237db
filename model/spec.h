#pragma once

#include <optional>
#include <vector>

#include "core/numbers.h"

namespace zrun {

enum class NormPlacement { before_sublayers, after_sublayers };
enum class QueryKeyNorm { none, each_head, all_heads };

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
};

}  // namespace zrun
