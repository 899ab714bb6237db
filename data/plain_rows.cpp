#include "data/plain_rows.h"

#include "core/text.h"
#include "data/columns.h"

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
  for (const std::string_view key : foreign_mask_columns) {
    if (!row.optional(key).is_array()) continue;
    throw InputError("{}: {} is not supported; give 'labels' in its place, with -100 for no target",
                     row.origin(), in_quotes(key));
  }
}

std::vector<int32_t> read_ids(const JsonFields& row, std::string_view key, bool are_labels,
                              int64_t vocabulary) {
  std::vector<int32_t> ids;
  for (const Json& entry : row.array(key)) {
    if (!entry.is_number() || entry.get<double>() != std::floor(entry.get<double>())) {
      throw InputError("{}: {}[{}] must be a whole number, not {}", row.origin(), key, ids.size(),
                       describe(entry));
    }
    const auto id = entry.get<double>();
    const bool ignored = are_labels && id == ignored_label;
    if (!ignored && (id < 0 || id >= static_cast<double>(vocabulary))) {
      throw InputError(
          "{}: {}[{}] is {}, outside the model's vocabulary (0 to {}); {}", row.origin(), key, ids.size(),
          describe(entry), vocabulary - 1,
          are_labels && id < 0 ? "use -100 for no target" : "tokenize with this model's tokenizer");
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

Findings unused_columns_of(const Json& row, const DatasetSource& source) {
  Findings findings;
  for (const auto& [name, value] : row.items()) {
    if (!uses_column(source, name)) findings.push_back({Finding::Kind::unused_column, name});
  }
  return findings;
}

bool is_prompt_with_completion(const JsonFields& row) {
  return row.mentions("prompt") && row.mentions("completion");
}

}  // namespace

std::string text_of_cell(const Json& value, std::string_view column, const std::string& origin) {
  if (value.is_structured()) {
    throw InputError("{}: {} must be a string, not {}", origin, in_quotes(column), describe(value));
  }
  if (value.is_null()) return "";
  return value.is_string() ? value.get<std::string>() : value.dump();
}

void append_whole_text(Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>& ids) {
  tokenizer.encode(text, ids);
  append_text_end(tokenizer, ids.empty() ? std::nullopt : std::optional(ids.back()), ids);
}

void append_text_end(const Tokenizer& tokenizer, std::optional<int32_t> last, std::vector<int32_t>& ids) {
  const std::vector<int32_t>& suffix = tokenizer.suffix();
  ids.insert(ids.end(), suffix.begin(), suffix.end());
  if ((suffix.empty() ? last : suffix.back()) != tokenizer.end_token()) ids.push_back(tokenizer.end_token());
}

EncodedRow encode_tokenized_row(const JsonFields& row, int64_t vocabulary) {
  if (!row.has("input_ids")) {
    std::string_view advice = "for rows of text, add 'type: completion'";
    if (row.mentions("messages") || row.mentions("conversations")) {
      advice = "for chats, add 'type: chat_template'";
    }
    if (is_prompt_with_completion(row)) advice = "for prompts and completions, add 'type: prompt_completion'";
    if (row.mentions("segments")) advice = "for segments, add 'type: input_output'";
    if (row.mentions("instruction")) advice = "for instructions, add 'type: alpaca'";
    throw InputError("{}: 'input_ids' is missing; {} to the dataset", row.origin(), advice);
  }
  refuse_other_masks(row);
  EncodedRow encoded{.tokens = read_ids(row, "input_ids", false, vocabulary)};
  const size_t count = encoded.tokens.size();
  if (row.has("labels")) {
    require_one_for_each_token(row, "labels", count);
    encoded.labels = read_ids(row, "labels", true, vocabulary);
  }
  const Range part = unpadded_part(row, count);
  refuse_packed_row(row, count, part);
  for (std::vector<int32_t>* ids : {&encoded.tokens, &encoded.labels}) {
    if (!ids->empty()) *ids = {ids->begin() + part.begin, ids->begin() + part.end};
  }
  return encoded;
}

EncodedRow encode_text_row(const JsonFields& row, const DatasetSource& source, Tokenizer& tokenizer) {
  if (!row.mentions(source.text_field)) {
    throw InputError("{}: {} is missing; {}", row.origin(), in_quotes(source.text_field),
                     is_prompt_with_completion(row)
                         ? "for prompts and completions, write 'type: prompt_completion'"
                         : "set the dataset's 'field' to the key that holds the text");
  }
  const std::string text = row.text(source.text_field);
  if (text.empty()) return {};
  EncodedRow encoded{.tokens = tokenizer.prefix()};
  append_whole_text(tokenizer, text, encoded.tokens);
  return encoded;
}

EncodedRow encode_prompt_completion_row(const Json& row, const std::string& origin,
                                        const DatasetSource& source, Tokenizer& tokenizer) {
  const JsonFields fields(row, origin);
  const auto text_of = [&](const std::string& column, std::string_view key) {
    if (!fields.mentions(column)) {
      throw InputError("{}: {} is missing; set the dataset's {} to the key that holds it", origin,
                       in_quotes(column), key);
    }
    if (fields.optional(column).is_array()) {
      throw InputError("{}: {} is a list; for messages, write 'type: chat_template'", origin,
                       in_quotes(column));
    }
    return text_of_cell(fields.optional(column), column, origin);
  };
  const std::string prompt = text_of(source.prompt_field, "field_prompt");
  const std::string completion = text_of(source.completion_field, "field_completion");
  if (completion.empty()) return {};
  EncodedRow encoded{.tokens = tokenizer.prefix(), .findings = unused_columns_of(row, source)};
  if (prompt.empty()) encoded.findings.push_back({Finding::Kind::empty_prompt});
  append_whole_text(tokenizer, prompt + completion, encoded.tokens);
  encoded.labels = encoded.tokens;
  if (source.train_on_inputs) return encoded;
  // A token that spans the boundary, such as the prompt's last space with the next word, is trained.
  std::vector<int32_t> prompt_ids = tokenizer.prefix();
  tokenizer.encode(prompt, prompt_ids);
  const auto first_trained = std::ranges::mismatch(encoded.labels, prompt_ids).in1;
  std::fill(encoded.labels.begin(), first_trained, ignored_label);
  return encoded;
}

EncodedRow encode_segments_row(const Json& row, const std::string& origin, const DatasetSource& source,
                               Tokenizer& tokenizer) {
  const JsonFields fields(row, origin);
  const Json& cell = fields.required("segments");
  const Json segments = cell.is_string() ? parse_json(cell.get<std::string>(), origin + ": segments") : cell;
  if (!segments.is_array()) fields.reject("segments", "a list of objects with a label and a text");
  EncodedRow encoded{.findings = unused_columns_of(row, source)};
  for (size_t index = 0; index < segments.size(); ++index) {
    const JsonFields segment(segments[index], fmt::format("{}: segment {}", origin, index + 1));
    const Json& label = segment.required("label");
    if (!label.is_boolean() && label != 0 && label != 1) segment.reject("label", "true or false");
    tokenizer.encode(segment.text("text"), encoded.tokens);
    if (!source.train_on_inputs && (label == false || label == 0)) {
      encoded.labels.resize(encoded.tokens.size(), ignored_label);
    }
    encoded.labels.insert(encoded.labels.end(), encoded.tokens.begin() + std::ssize(encoded.labels),
                          encoded.tokens.end());
  }
  return encoded;
}

}  // namespace zrun
