#include "cli/merge/merge_plan.h"

#include <fmt/ranges.h>

#include "checkpoint/model_weights.h"

namespace zrun {
namespace {

// The whole A matrix (B for an embedding) is held in memory, so this limit bounds the memory of a merge.
constexpr int64_t most_adapter_elements = 64 * mebi;

class MergePlanner {
 public:
  MergePlanner(const WeightFiles& model, const AdapterFiles& adapter, MergePlan& plan)
      : model_(model), adapter_(adapter), plan_(plan) {}

  void run(const JsonFields& config) {
    for (const std::string& name : model_.names()) plan_.tensors[name].source = name;
    // The default depends on the architecture, but an untied model's head differs from its embedding.
    const bool stores_head = model_.find(head_weight) != nullptr;
    const bool has_embedding = model_.find(embedding_weight) != nullptr;
    const bool claims_tie = config.flag_or("tie_word_embeddings", has_embedding || !stores_head);
    const bool is_tied = claims_tie && !head_differs_from_embedding(model_);
    plan_.unties_head = !is_tied && claims_tie && config.has("tie_word_embeddings");
    if (is_tied && !has_embedding) refuse_changes_to_vocabulary(config);
    if (is_tied && has_embedding) plan_.tensors[head_weight].source = embedding_weight;
    place_adapter();
    if (!is_tied || !has_embedding) return;
    resolve_tied_pair();
    // torch.save lists a tied matrix under both of its names, but stores it once.
    const bool drops_head =
        !stores_head || (config.has("tie_word_embeddings") && !is_safetensors(model_.file_of(head_weight)));
    if (!plan_.unties_head && drops_head) plan_.tensors.erase(head_weight);
  }

 private:
  const Shape& shape_in_adapter(const std::string& name) const { return adapter_.weights.find(name)->shape; }

  const StoredTensor* source_of(const std::string& tensor) const {
    const auto recipe = plan_.tensors.find(tensor);
    return recipe == plan_.tensors.end() ? nullptr : model_.find(recipe->second.source);
  }

  TensorRecipe& place(const std::string& tensor, const Shape& shape) {
    const StoredTensor* stored = source_of(tensor);
    if (stored == nullptr || stored->shape != shape) {
      throw InputError(
          "the adapter in {} is for a {} of the shape {}, and {} has {}; set base_model to the model that it "
          "was trained on",
          adapter_.folder.string(), in_quotes(tensor), shape, model_.folder().string(),
          stored == nullptr ? "none" : fmt::format("one of {}", stored->shape));
    }
    TensorRecipe& recipe = plan_.tensors.at(tensor);
    model_.require(std::array{TensorInfo{recipe.source, shape}});
    return recipe;
  }

  void place_lora(const std::string& module, const LoraModule& lora) {
    const int64_t inputs = shape_in_adapter(lora.a)[1];
    const int64_t outputs = shape_in_adapter(lora.b)[0];
    place(module + ".weight", lora.is_embedding ? Shape{inputs, outputs} : Shape{outputs, inputs}).lora =
        &lora;
    if (lora.rank * (lora.is_embedding ? outputs : inputs) > most_adapter_elements) {
      throw InputError("{} has over {} elements, the limit for a merge; use PEFT for this adapter",
                       in_quotes(lora.is_embedding ? lora.b : lora.a), format_count(most_adapter_elements));
    }
    if (lora.bias.empty()) return;
    if (model_.find(module + ".bias") == nullptr) {
      throw InputError(
          "the adapter in {} has lora_bias, but {} has no bias to add it to, so it cannot be merged; load it "
          "with PEFT instead",
          adapter_.folder.string(), in_quotes(module));
    }
    place(module + ".bias", {outputs}).lora = &lora;
  }

  void place_adapter() {
    for (const auto& [module, lora] : adapter_.loras) place_lora(module, lora);
    for (const auto* whole : {&adapter_.replacements, &adapter_.copies}) {
      for (const auto& [tensor, name] : *whole) place(tensor, shape_in_adapter(name)).replacement = name;
    }
    for (const auto& [tensor, tokens] : adapter_.token_rows) {
      const StoredTensor* stored = source_of(tensor);
      const int64_t rows = stored == nullptr || stored->shape.empty() ? 0 : stored->shape[0];
      place(tensor, {std::max(rows, std::ranges::max(tokens.rows) + 1), shape_in_adapter(tokens.name)[1]})
          .tokens = &tokens;
    }
  }

  [[noreturn]] void refuse_tied_change(const std::string& tensor) const {
    throw InputError(
        "the adapter in {} changes {}, but the model ties its head to its embedding, so a merge would change "
        "both; load the adapter with PEFT instead",
        adapter_.folder.string(), in_quotes(tensor));
  }

  // In an unknown architecture, only the shape shows which tensors may be tied.
  void refuse_changes_to_vocabulary(const JsonFields& config) const {
    const auto refuse_if_tied = [&](const std::string& tensor, bool is_embedding) {
      const StoredTensor* stored = model_.find(tensor);
      const bool has_token_rows =
          stored != nullptr && stored->shape.size() == 2 && config.optional("vocab_size") == stored->shape[0];
      if (is_embedding || has_token_rows || tensor.ends_with(head_weight) ||
          tensor.ends_with("embed_tokens.weight")) {
        refuse_tied_change(tensor);
      }
    };
    for (const auto& [module, lora] : adapter_.loras) refuse_if_tied(module + ".weight", lora.is_embedding);
    for (const auto* whole : {&adapter_.replacements, &adapter_.copies}) {
      for (const auto& entry : *whole) refuse_if_tied(entry.first, false);
    }
  }

  // The head and the embedding share one matrix, until modules_to_save gives one of them its own copy. Each
  // has its own LoRA, and the embedding's trained rows are the head's too, unless that has its own.
  void resolve_tied_pair() {
    TensorRecipe& embedding = plan_.tensors.at(embedding_weight);
    TensorRecipe& head = plan_.tensors.at(head_weight);
    const bool copies_head = adapter_.copies.contains(head_weight);
    const bool copies_embedding = adapter_.copies.contains(embedding_weight);
    plan_.unties_head = head.tokens != nullptr || head.lora != nullptr || embedding.lora != nullptr;
    if (head.tokens == nullptr && !copies_head) head.tokens = embedding.tokens;
    if (adapter_.peft.ties_saved_head || !(copies_head || copies_embedding)) {
      if (!head.replacement.empty()) embedding.replacement = head.replacement;  // PEFT loads the head last.
      head.replacement = embedding.replacement;
      return;
    }
    for (const char* written : {embedding_weight, head_weight}) {
      const auto replacement = adapter_.replacements.find(written);
      if (replacement == adapter_.replacements.end()) continue;
      if (!copies_embedding) embedding.replacement = replacement->second;
      if (!copies_head) head.replacement = replacement->second;
    }
    plan_.unties_head = true;
  }

  const WeightFiles& model_;
  const AdapterFiles& adapter_;
  MergePlan& plan_;
};

}  // namespace

MergePlan::MergePlan(const WeightFiles& model, const JsonFields& config, const AdapterFiles& adapter) {
  MergePlanner(model, adapter, *this).run(config);
}

}  // namespace zrun
