#pragma once

#include "cli/merge/merge_plan.h"
#include "cli/merge/trained_base.h"
#include "compute/device.h"

namespace zrun {

// Writes the safetensors files of a merged model in chunks, so that memory use stays bounded.
class MergedWeights {
 public:
  // Throws an InputError if an adapter tensor has no match in the model. `adapter` must outlive this object.
  MergedWeights(FileSystem& files, const Path& model_folder, const AdapterFiles& adapter,
                const std::optional<BaseRounding>& rounding, int threads);

  // The base model as its files have it.
  const WeightFiles& model() const { return stored_; }
  const std::optional<Resizing>& resizing() const { return vocabulary_.resizing; }
  const std::optional<BaseRounding>& rounding() const { return rounding_; }
  const std::map<std::string, int64_t>& file_sizes() const { return file_sizes_; }
  // The text of the index, for a model that needs one.
  std::optional<std::string> index_json() const;
  // Updates the text of config.json for the merged weights and the sequence length of their training.
  void finish_config(std::string& text, int64_t sequence_len, const Notify& notify) const;

  void write(const std::string& file_name, File& out,
             const std::function<void(int64_t bytes)>& advance) const;

 private:
  using Sink = std::function<void(std::span<const std::byte>)>;

  void lay_out_files();
  void report_base(const Notify& notify) const;
  void report_resizing(const Notify& notify) const;
  void copy_tensor(const std::string& name, const Sink& sink) const;
  void merge_tensor(const std::string& name, const TensorRecipe& recipe, const Sink& sink) const;
  // In the next two functions, `values` holds the given rows of a tensor.
  void replace_token_rows(const TokenRows& tokens, Range rows, std::span<float> values) const;
  void add_lora(const LoraModule& lora, std::vector<float>& right_factor, Range rows,
                std::vector<float>& values) const;
  std::vector<float> read_adapter(const std::string& name, Range elements) const;
  // Reads the given columns of an adapter matrix, and returns them as rows.
  std::vector<float> read_transposed(const std::string& name, Range columns) const;

  const AdapterFiles& adapter_;
  std::string config_origin_;
  Json config_;
  bool is_stored_quantized_;
  std::optional<BaseRounding> rounding_;
  WeightFiles stored_;
  MergedVocabulary vocabulary_;
  WeightFiles model_;  // With the adapter's vocabulary size, and the rounding that it was trained over.
  MergePlan plan_;
  std::map<std::string, std::vector<NamedTensor>> tensors_by_file_;
  std::map<std::string, int64_t> file_sizes_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace zrun
