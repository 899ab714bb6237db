#pragma once

#include "checkpoint/model_files.h"
#include "checkpoint/weight_files.h"

// Finds the weights in a Hugging Face model folder as from_pretrained does.
namespace zrun {

// The files from which a model's weights are loaded, in order of preference.
constexpr auto weights_entry_names = std::to_array<std::string_view>(
    {single_weights_name, weights_index_name, "pytorch_model.bin", "pytorch_model.bin.index.json"});

constexpr std::string_view pickled_adapter_name = "adapter_model.bin";

constexpr const char* embedding_weight = "model.embed_tokens.weight";
constexpr const char* head_weight = "lm_head.weight";

inline bool is_weights_index(std::string_view name) { return name.ends_with(".index.json"); }

// Whether it belongs to a model or an adapter in torch.save's format.
bool is_pickled_weights_file(std::string_view name);

bool has_weights(FileSystem& files, const Path& folder);

// The files that an index names.
std::set<std::string> read_weights_index(FileSystem& files, const Path& path);

// Opens the weights without renaming any tensor.
WeightFiles open_stored_weights(FileSystem& files, const Path& folder);

// Renames a decoder's tensors as transformers' ForCausalLM classes do, which tolerate an extra or missing
// `model.` prefix. A tied matrix that is stored only as the LM head becomes the embedding.
void standardize_names(WeightFiles& weights, bool config_ties_head);

// transformers unties a head that is stored with other values than the embedding, whatever the config says.
bool head_differs_from_embedding(const WeightFiles& weights);

}  // namespace zrun
