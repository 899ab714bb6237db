#include "data/readers.h"

#include "core/text.h"
#include "data/text_stream.h"

namespace zrun {
namespace {

void require_one_for_each_token(const JsonFields& row, std::string_view key, size_t tokens) {
  if (row.array(key).size() == tokens) return;
  throw InputError("{}: '{}' has {} entries but 'input_ids' has {}; they must be equally long", row.origin(),
                   key, row.array(key).size(), tokens);
}

// Padding is cut off rather than masked, which gives the same loss for less work.
Range unpadded_part(const JsonFields& row, size_t tokens) {
  if (!row.has("attention_mask")) return {0, static_cast<int64_t>(tokens)};
  require_one_for_each_token(row, "attention_mask", tokens);
  const Json& mask = row.array("attention_mask");
  const auto is_padding = [](const Json& flag) { return flag == 0 || flag == false; };
  const auto first = std::ranges::find_if_not(mask, is_padding);
  const auto last =
      std::find_if(first, mask.end(), [](const Json& flag) { return flag != 1 && flag != true; });
  if (!std::all_of(last, mask.end(), is_padding)) {
    row.reject("attention_mask", "ones, with zeros at the ends only (one sample to a row)");
  }
  return {first - mask.begin(), last - mask.begin()};
}

void refuse_packed_row(const JsonFields& row, size_t tokens, Range part) {
  if (!row.has("position_ids")) return;
  require_one_for_each_token(row, "position_ids", tokens);
  const Json& positions = row.array("position_ids");
  for (int64_t i = part.begin; i < part.end; ++i) {
    if (positions[i] != i && positions[i] != i - part.begin) {
      row.reject("position_ids", "0, 1, 2, ... (one sample to a row)");
    }
  }
}

// Ignoring these would train the very tokens that they are meant to leave out.
void refuse_other_masks(const JsonFields& row) {
  for (const std::string_view key :
       {"completion_mask", "assistant_masks", "loss_mask", "label", "lables", "Labels"}) {
    if (!row.optional(key).is_array()) continue;
    throw InputError("{}: {} is not supported; give 'labels' in its place, with -100 for no target",
                     row.origin(), in_quotes(key));
  }
}

}  // namespace

void SampleReader::read(const Path& path) {
  const FileFormat format = format_of(source_, path);
  file_ = std::make_unique<TextFile>(path);
  TextFile& file = *file_;
  rows_have_labels_.reset();
  if (format == FileFormat::text) {
    extend_document(tokenizer_->prefix());
    encode_text_file(file, *tokenizer_, [this](std::span<const int32_t> ids) { extend_document(ids); });
    end_document();
    return;
  }
  while (const std::optional<std::string_view> line = file.next_line(max_text_bytes)) {
    const std::string_view content = trim(*line);
    if (content.empty()) continue;
    const std::string origin = fmt::format("{}:{}", path.string(), file.line_number());
    if (content[0] != '{' || content == "{") {
      throw InputError("{}: expected JSON Lines, with one whole object on each line, not {}", origin,
                       in_quotes(content));
    }
    const Json row = parse_json(*line, origin);
    if (source_.type == RowType::tokenized) {
      read_tokenized_row({row, origin});
    } else {
      read_text_row({row, origin});
    }
  }
}

std::vector<int32_t> SampleReader::read_ids(const JsonFields& row, std::string_view key,
                                            bool are_labels) const {
  std::vector<int32_t> ids;
  for (const Json& entry : row.array(key)) {
    if (!entry.is_number() || entry.get<double>() != std::floor(entry.get<double>())) {
      throw InputError("{}: {}[{}] must be a whole number, not {}", row.origin(), key, ids.size(),
                       describe(entry));
    }
    const auto id = entry.get<double>();
    const bool ignored = are_labels && id == ignored_label;
    if (!ignored && (id < 0 || id >= static_cast<double>(limits_.vocabulary))) {
      throw InputError(
          "{}: {}[{}] is {}, outside the model's vocabulary (0 to {}); {}", row.origin(), key, ids.size(),
          describe(entry), limits_.vocabulary - 1,
          are_labels && id < 0 ? "use -100 for no target" : "tokenize with this model's tokenizer");
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

void SampleReader::read_tokenized_row(const JsonFields& row) {
  if (!row.has("input_ids")) {
    throw InputError("{}: 'input_ids' is missing; for rows of text, add 'type: completion' to the dataset",
                     row.origin());
  }
  refuse_other_masks(row);
  if (std::exchange(rows_have_labels_, row.has("labels")) == !row.has("labels")) {
    throw InputError(
        "{}: only some rows have 'labels'; give them in every row, or in none to train every token",
        row.origin());
  }
  const std::vector<int32_t> tokens = read_ids(row, "input_ids", false);
  if (row.has("labels")) require_one_for_each_token(row, "labels", tokens.size());
  const std::vector<int32_t> labels = row.has("labels") ? read_ids(row, "labels", true) : tokens;
  Range part = unpadded_part(row, tokens.size());
  refuse_packed_row(row, tokens.size(), part);

  if (part.size() > limits_.longest_row) {
    if (limits_.excess_length == ExcessLength::raise) {
      throw InputError(
          "{}: the row has {} tokens but sequence_len is {}; raise it, or change excess_length_strategy",
          row.origin(), part.size(), limits_.longest_row);
    }
    if (limits_.excess_length == ExcessLength::drop) {
      ++counts_.too_long;
      return;
    }
    ++counts_.truncated;
    part.end = part.begin + limits_.longest_row;
  }
  emit({std::span(tokens).subspan(part.begin, part.size()),
        std::span(labels).subspan(part.begin, part.size())});
}

void SampleReader::read_text_row(const JsonFields& row) {
  if (!row.mentions(source_.text_field)) {
    throw InputError("{}: {} is missing; set the dataset's 'field' to the key that holds the text",
                     row.origin(), in_quotes(source_.text_field));
  }
  const std::string text = row.text(source_.text_field);
  if (text.empty()) {
    ++counts_.without_target;
    return;
  }
  std::vector<int32_t> ids = tokenizer_->prefix();
  tokenizer_->encode(text, ids);
  extend_document(ids);
  end_document();
}

// A document is cut into consecutive rows, so none of it is lost to sequence_len.
void SampleReader::extend_document(std::span<const int32_t> ids) {
  for (const int32_t id : ids) {
    if (id >= limits_.vocabulary) {
      throw InputError(
          "{}{}: the tokenizer gives id {} for {}, outside the model's vocabulary (0 to {}); use the model's "
          "own tokenizer",
          file_->path().string(), file_->line_number() > 0 ? fmt::format(":{}", file_->line_number()) : "",
          id, in_quotes(tokenizer_->spelling(id)), limits_.vocabulary - 1);
    }
    if (std::ssize(document_tail_) == limits_.longest_row) {
      emit({document_tail_, document_tail_});
      document_tail_.clear();
    }
    document_tail_.push_back(id);
  }
}

void SampleReader::end_document() {
  extend_document(tokenizer_->suffix());
  const int32_t end_token = tokenizer_->end_token();
  if (document_tail_.empty() || document_tail_.back() != end_token) extend_document({&end_token, 1});
  emit({document_tail_, document_tail_});
  document_tail_.clear();
}

void SampleReader::emit(Sample sample) {
  if (sample.labels.size() > 1 && std::ranges::max(sample.labels.subspan(1)) >= 0) {
    sink_(sample, file_->bytes_read());
  } else {
    ++counts_.without_target;
  }
}

}  // namespace zrun
