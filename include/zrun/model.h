// A Hugging Face decoder, sharded by ZeRO, for a loss of your own.
#pragma once

#include <zrun/optimizer.h>

#include <string_view>

namespace zrun {

namespace detail {
struct ModelState;
}

using Tokens = std::vector<std::int32_t>;

struct Sequence {
  Tokens prompt{};  // Not empty.
  Tokens response{};
};

// For each sequence, a value for each token of its response.
using TokenValues = std::vector<std::vector<float>>;

// Freezes the model and trains a LoRA adapter, in fp32 and without dropout. Checkpoints then hold the adapter
// in PEFT's format.
struct LoraOptions {
  std::int64_t rank = 8;
  double alpha = 16;
  std::vector<std::string> target_modules{};  // As PEFT's. Empty for every linear layer but the head.
  // Optional: the folder of an adapter to train further, which keeps its own rank, alpha and modules.
  std::filesystem::path adapter{};
};

struct ModelOptions {
  // Activations have the weights' precision. The seed serves sampling and reinit_weights too.
  OptimizerOptions optimizer{};
  std::int64_t sequence_len = 1024;  // The most tokens in a prompt and its response together.
  // A rank computes this many times sequence_len tokens at once, as whole sequences without padding.
  std::int64_t micro_batch_size = 1;
  // A rank samples this many responses at once, and has a KV cache of sequence_len tokens for each. With 0
  // there is no cache, and no sample().
  std::int64_t sampling_batch_size = 8;
  bool gradient_checkpointing = false;
  bool reinit_weights = false;  // Draws the weights at random, and needs no file of them.
  std::optional<LoraOptions> lora{};
};

// The model's generation_config.json and its tokenizer give the stop tokens, and nothing else.
struct SampleOptions {
  std::int64_t max_new_tokens = 128;
  double temperature = 1;  // 0 takes the likeliest token.
  std::int64_t top_k = 0;  // 0 keeps all tokens.
  double top_p = 1;
  // Any of these ends a response, as its last token. By default the model's eos_token_id.
  std::optional<Tokens> stop_tokens{};
};

// Owns a model with its optimizer, its activations and its KV cache, all allocated when it is made.
//
// Every call that is not const is collective, as are making and destroying one; job.h has the rules. All
// ranks pass the same arguments, and all get the whole result. zrun divides the work without regard to the
// number of ranks, so in stages 2 and 3 results and updates have the same bits on any number.
//
// A call keeps nothing of its arguments. If they are wrong on any rank, or differ between ranks, it throws an
// Error on every rank and changes nothing.
class Model {
 public:
  // `base_model` is a folder that from_pretrained loads, or ORG/NAME on the Hub.
  Model(Job& job, const std::filesystem::path& base_model, const ModelOptions& options = {});
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model();

  // Steps, saves and loads this model, and lives as long as it. transformers or PEFT loads its checkpoints.
  Optimizer& optimizer() const;

  // With the model's tokenizer.json. The special tokens are those that it puts around any text, as a BOS.
  Tokens encode(std::string_view text, bool add_special_tokens = true) const;
  // The bytes that the tokens stand for, special ones too. They need not be whole UTF-8 characters.
  std::string decode(const Tokens& tokens) const;

  // The natural logarithm of each response token's probability, given all before it, at temperature 1.
  TokenValues log_probs(const std::vector<Sequence>& sequences);

  // Adds the gradient of the sum of weight * log-probability to the optimizer's, whose step lowers that sum.
  // So a weight is the derivative of your loss by that log-probability. It does its own forward pass.
  void backward(const std::vector<Sequence>& sequences, const TokenValues& weights);

  // Each prompt with a response from the current weights. Equal prompts get independent responses, and share
  // work if they are neighbours. Each call draws afresh, and a resumed run draws as if it had not stopped.
  std::vector<Sequence> sample(const std::vector<Tokens>& prompts, const SampleOptions& options = {});

 private:
  std::unique_ptr<detail::ModelState> state_;
};

}  // namespace zrun
