#pragma once

#include <functional>
#include <span>

#include "core/text_file.h"
#include "data/source.h"
#include "data/tokenizer.h"

namespace zrun {

constexpr int32_t ignored_label = -100;

// Labels are not shifted: the first is never a target.
struct Sample {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;
};

struct RowCounts {
  int64_t too_long = 0;
  int64_t without_target = 0;
  int64_t truncated = 0;
};

// Turns a dataset's files into checked samples, each with at least one target.
class SampleReader {
 public:
  // The sink also learns how many bytes of the file have been read.
  using Sink = std::function<void(Sample, int64_t)>;

  // `tokenizer` is needed for text only.
  SampleReader(DatasetSource source, RowLimits limits, Tokenizer* tokenizer, Sink sink)
      : source_(std::move(source)), limits_(limits), tokenizer_(tokenizer), sink_(std::move(sink)) {}

  void read(const Path& path);
  const RowCounts& counts() const { return counts_; }

 private:
  void read_tokenized_row(const JsonFields& row);
  void read_text_row(const JsonFields& row);
  std::vector<int32_t> read_ids(const JsonFields& row, std::string_view key, bool are_labels) const;
  void extend_document(std::span<const int32_t> ids);
  void end_document();
  void emit(Sample sample);

  DatasetSource source_;
  RowLimits limits_;
  Tokenizer* tokenizer_;
  Sink sink_;
  RowCounts counts_;
  std::unique_ptr<TextFile> file_;
  std::optional<bool> rows_have_labels_;
  std::vector<int32_t> document_tail_;  // The tokens since the document's last full row.
};

}  // namespace zrun
