#include "data/readers.h"

#include "core/random.h"
#include "core/text.h"
#include "data/dataset_report.h"
#include "data/files/contents.h"
#include "data/plain_rows.h"
#include "data/sample_order.h"
#include "data/text_stream.h"

namespace zrun {

SampleReader::SampleReader(const DatasetSource& source, RowLimits limits, TokenizerPool* tokenizers,
                           const ChatModel* chat_model, Sink sink)
    : source_(source), limits_(limits), tokenizers_(tokenizers), sink_(std::move(sink)) {
  if (source.type == RowType::chat) chat_.emplace(source, *chat_model, tokenizers->front(), limits);
}

DatasetReport SampleReader::read(const std::vector<Path>& files) {
  std::vector<int64_t> sizes;
  for (const Path& file : files) {
    if (format_of(source_, file) == FileFormat::text && source_.split.is_sliced()) {
      throw InputError(
          "{} is plain text, which has no rows for {} to slice; cut the file, or write 'split: {}'",
          file.string(), in_quotes(source_.split.text), source_.split.name);
    }
    if (source_.shard.count > 1 && format_of(source_, file) == FileFormat::text) {
      throw InputError(
          "{} is plain text, which has no rows for 'shards' to choose from; cut the file instead",
          file.string());
    }
    all_bytes_ += sizes.emplace_back(local_files().open(file, OpenMode::read)->size());
  }
  const auto count_rows = [&] {
    int64_t rows = 0;
    for (const Path& file : files) rows += open_rows(source_, file)->count_rows();
    return rows;
  };
  const Range wanted = source_.split.rows(count_rows);
  if (source_.shard.count > 1) split_rows_ = wanted.overlap({0, count_rows()}).size();
  for (size_t index = 0; index < files.size() && rows_seen_ < wanted.end; ++index) {
    file_bytes_ = {file_bytes_.end, file_bytes_.end + sizes[index]};
    const FileFormat format = format_of(source_, files[index]);
    format == FileFormat::text ? read_text(files[index])
                               : read_rows(*open_rows(source_, files[index]), wanted);
  }
  return report_;
}

// `row` counts from the start of the split. The first shards get one row more, as in the `datasets` library.
bool SampleReader::is_in_shard(int64_t row) const {
  const RandomShard& shard = source_.shard;
  if (shard.count == 1) return true;
  const uint64_t key = random_key(shard.seed, RandomPurpose::shuffle, 0, "shards");
  return row < split_rows_ && permute(row, split_rows_, key) % shard.count == shard.index;
}

void SampleReader::read_text(const Path& path) {
  TextFile file = open_text(path);
  share_of_file_ = [&] { return share_of(file); };
  const auto extend = [&](std::span<const int32_t> ids) {
    require_known(ids, path.string());
    extend_document(ids);
  };
  const Tokenizer& tokenizer = tokenizers_->front();
  extend(tokenizer.prefix());
  encode_text_file(file, *tokenizers_, extend);
  std::vector<int32_t> end;
  append_text_end(tokenizer, document_tail_.empty() ? std::nullopt : std::optional(document_tail_.back()),
                  end);
  extend(end);
  end_document();
}

void SampleReader::read_rows(RowStream& stream, Range wanted) {
  constexpr int64_t batch_bytes = 4 * mebi;
  share_of_file_ = [&] { return stream.share_read(); };
  rows_have_labels_.reset();
  for (bool more = true; more;) {
    // The first batches are small, so that a dataset of which no row is valid is refused quickly.
    const size_t batch_rows = std::clamp<int64_t>(rows_seen_, 64, 8 * kibi);
    std::vector<RawRow> batch;
    for (int64_t bytes = 0; bytes < batch_bytes && batch.size() < batch_rows;) {
      std::optional<RawRow> row = rows_seen_ < wanted.end ? stream.next() : std::nullopt;
      more = row.has_value();
      if (!row) break;
      if (const int64_t index = rows_seen_++ - wanted.begin; index >= 0 && is_in_shard(index)) {
        bytes += std::ssize(batch.emplace_back(std::move(*row)).json);
      }
    }
    add_rows(batch);
    if (more) refuse_many_invalid_rows(source_, report_);
  }
}

EncodedRow SampleReader::encode(const RawRow& row, Tokenizer* tokenizer) const {
  if (tokenizer == nullptr) {
    return encode_tokenized_row({parse_json(row.json, row.origin), row.origin}, limits_.vocabulary);
  }
  if (chat_) return chat_->encode(row.json, row.origin, *tokenizer);
  const Json fields = parse_json(row.json, row.origin);
  if (source_.type == RowType::alpaca) return encode_alpaca_row(fields, row.origin, source_, *tokenizer);
  if (source_.type == RowType::segments) return encode_segments_row(fields, row.origin, source_, *tokenizer);
  if (source_.type == RowType::prompt_completion) {
    return encode_prompt_completion_row(fields, row.origin, source_, *tokenizer);
  }
  return encode_text_row({fields, row.origin}, source_, *tokenizer);
}

void SampleReader::add_rows(const std::vector<RawRow>& rows) {
  if (source_.type == RowType::tokenized) {
    for (const RawRow& row : rows) add_sample(encode(row, nullptr), row.origin);
    return;
  }
  std::vector<EncodedRow> encoded(rows.size());
  tokenizers_->for_each(rows.size(), [&](Tokenizer& tokenizer, size_t index) {
    encoded[index] = encode(rows[index], &tokenizer);
    require_known(encoded[index].tokens, rows[index].origin);
  });
  for (size_t index = 0; index < rows.size(); ++index) {
    if (source_.type == RowType::completion) {
      extend_document(encoded[index].tokens);
      end_document();
    } else {
      add_sample(std::move(encoded[index]), rows[index].origin);
    }
  }
}

void SampleReader::add_sample(EncodedRow row, const std::string& origin) {
  const bool has_labels = !row.labels.empty();
  if (!row.tokens.empty() && std::exchange(rows_have_labels_, has_labels) == !has_labels) {
    throw InputError(
        "{}: only some rows have 'labels'; give them in every row, or in none to train every token", origin);
  }
  ++report_.rows_read;
  if (!row.error.empty()) return report_.add(std::move(row.findings), row.error);
  if (admit(row, origin)) {
    const size_t kept = std::min<size_t>(row.tokens.size(), limits_.longest_row);
    emit({std::span(row.tokens).first(kept), std::span(has_labels ? row.labels : row.tokens).first(kept)});
  }
  report_.add(std::move(row.findings), origin);
}

// A row that is dropped keeps only the findings that say why.
bool SampleReader::admit(EncodedRow& row, const std::string& origin) const {
  using Kind = Finding::Kind;
  const bool is_too_long = std::ssize(row.tokens) > limits_.longest_row;
  if (is_too_long && limits_.excess_length == ExcessLength::raise) {
    throw InputError(
        "{}: the row has {} tokens but sequence_len is {}; raise it, or change excess_length_strategy",
        origin, row.tokens.size(), limits_.longest_row);
  }
  if (is_too_long && limits_.excess_length == ExcessLength::drop) {
    row.findings = {{Kind::too_long}};
    return false;
  }
  const auto drops = [&](const Finding& finding) { return drops_row(finding, source_); };
  if (std::ranges::any_of(row.findings, drops)) {
    std::erase_if(row.findings, std::not_fn(drops));
    row.findings.push_back({Kind::dropped_for_omission});
    return false;
  }
  if (is_too_long) row.findings.push_back({Kind::truncated});
  return true;
}

void SampleReader::require_known(std::span<const int32_t> ids, std::string_view origin) const {
  const auto unknown = std::ranges::find_if(ids, [&](int32_t id) { return id >= limits_.vocabulary; });
  if (unknown == ids.end()) return;
  throw InputError(
      "{}: the tokenizer gives id {} for {}, outside the model's vocabulary (0 to {}); use the model's "
      "own tokenizer, or list the token in 'tokens' to give it an embedding",
      origin, *unknown, in_quotes(tokenizers_->front().spelling(*unknown)), limits_.vocabulary - 1);
}

// A document is split into consecutive samples, so sequence_len drops none of it.
void SampleReader::extend_document(std::span<const int32_t> ids) {
  while (!ids.empty()) {
    if (std::ssize(document_tail_) == limits_.longest_row) end_document();
    const std::span part =
        ids.first(std::min<size_t>(ids.size(), limits_.longest_row - document_tail_.size()));
    document_tail_.insert(document_tail_.end(), part.begin(), part.end());
    ids = ids.subspan(part.size());
  }
}

void SampleReader::end_document() {
  emit({document_tail_, document_tail_});
  document_tail_.clear();
}

void SampleReader::emit(Sample sample) {
  const int64_t targets = sample.targets();
  if (targets == 0) {
    report_.add({{Finding::Kind::without_target}}, "");
    return;
  }
  ++report_.samples;
  report_.tokens += std::ssize(sample.tokens);
  report_.targets += targets;
  const double bytes_read =
      static_cast<double>(file_bytes_.begin) + (share_of_file_() * static_cast<double>(file_bytes_.size()));
  sink_(sample, bytes_read / static_cast<double>(all_bytes_));
}

}  // namespace zrun
