#pragma once

#include "checkpoint/weight_files.h"
#include "core/json.h"

// Gives a model another vocabulary size than its files have.
namespace zrun {

struct Resizing {
  bool operator==(const Resizing&) const = default;

  int64_t rows = 0;
  // If set, new rows are drawn from a normal distribution. Otherwise each is the mean of the stored rows.
  std::optional<float> deviation;
};

// Whether a tensor of this name has a row for each token.
bool has_token_rows(std::string_view tensor);

// Returns a view in which those tensors, if they have `stored_rows`, are cut or extended. A new row depends
// only on the files and on `resizing`, so that every rank and a later merge get the same bits.
WeightFiles resize_vocabulary(const WeightFiles& stored, int64_t stored_rows, const Resizing& resizing);

// Updates the text of a config.json.
void set_vocabulary_size(std::string& config_text, int64_t rows);

// The text of the zrun-base.txt of an adapter that was trained on a resized model.
std::string resized_base_record(std::string_view digest, const Resizing& resizing);

// Returns nothing unless `record` is such a text.
std::optional<Resizing> parse_resized_base_record(std::string_view record);

// Returns the text of an adapter's zrun-base.txt, or nothing if zrun did not train the adapter.
std::optional<std::string> read_base_record(FileSystem& files, const Path& adapter_folder);

}  // namespace zrun
