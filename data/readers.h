#pragma once

#include <functional>

#include "data/chat/encoder.h"
#include "data/dataset_report.h"
#include "data/files/row_stream.h"
#include "data/tokenizer/tokenizer_pool.h"

namespace zrun {

// Turns a dataset's files into checked samples, each with at least one target.
class SampleReader {
 public:
  // Receives each sample, and the fraction of the files that has been read.
  using Sink = std::function<void(Sample, double)>;

  // Pre-tokenized rows need no `tokenizers`, and only chats need `chat_model`. `source` must outlive the
  // reader.
  SampleReader(const DatasetSource& source, RowLimits limits, TokenizerPool* tokenizers,
               const ChatModel* chat_model, Sink sink);

  DatasetReport read(const std::vector<Path>& files);

 private:
  void read_rows(RowStream& stream, Range wanted);
  bool is_in_shard(int64_t row) const;
  void read_text(const Path& path);
  EncodedRow encode(const RawRow& row, Tokenizer* tokenizer) const;
  void add_rows(const std::vector<RawRow>& rows);
  void add_sample(EncodedRow row, const std::string& origin);
  bool admit(EncodedRow& row, const std::string& origin) const;
  void require_known(std::span<const int32_t> ids, std::string_view origin) const;
  void extend_document(std::span<const int32_t> ids);
  void end_document();
  void emit(Sample sample);

  const DatasetSource& source_;
  RowLimits limits_;
  TokenizerPool* tokenizers_;
  std::optional<ChatEncoder> chat_;
  Sink sink_;
  DatasetReport report_;
  int64_t rows_seen_ = 0;
  int64_t split_rows_ = 0;  // Counted only if the dataset has shards.
  std::function<double()> share_of_file_;
  Range file_bytes_;  // The current file's range within the bytes of all files.
  int64_t all_bytes_ = 1;
  std::optional<bool> rows_have_labels_;
  std::vector<int32_t> document_tail_;  // The document's tokens that do not fill a sample yet.
};

}  // namespace zrun
