
#include <fmt/ranges.h>

#include <list>

#include "core/text.h"
#include "data/columns.h"
#include "data/plain_rows.h"

namespace zrun {
namespace {

struct Exchange {
  std::string instruction;
  std::string input;
  std::string output;
};

// LLaMA-Factory's form: a list of [instruction, output] pairs.
std::vector<Exchange> read_history(const Json& value, const std::string& origin) {
  const Json pairs = value.is_string() ? parse_json(value.get<std::string>(), origin + ": history") : value;
  const auto is_pair = [](const Json& pair) {
    return pair.is_array() && pair.size() == 2 && pair[0].is_string() && pair[1].is_string();
  };
  if (!pairs.is_array() || !std::ranges::all_of(pairs, is_pair)) {
    throw InputError("{}: 'history' must be a list of [instruction, output] pairs, not {}", origin,
                     describe(pairs));
  }
  std::vector<Exchange> history;
  for (const Json& pair : pairs) history.push_back({.instruction = pair[0], .output = pair[1]});
  return history;
}

class AlpacaRow {
 public:
  AlpacaRow(const Json& row, const std::string& origin, const PromptFormat& format) {
    const JsonFields fields(row, origin);
    std::set<AlpacaColumn> present;
    for (const auto& [name, value] : row.items()) {
      const AlpacaColumn column = alpaca_column(name, format);
      present.insert(column);
      if (column == AlpacaColumn::unused) findings.push_back({Finding::Kind::unused_column, name});
      if (column == AlpacaColumn::unused || value.empty() || value == Json("")) continue;
      if (column == AlpacaColumn::history) {
        history = read_history(value, origin);
      } else if (name == "instruction" || name == "input" || name == "output") {
        texts_[column].emplace_front(name, text_of_cell(value, name, origin));
      } else {
        texts_[column].emplace_back(name, text_of_cell(value, name, origin));
      }
    }
    const PromptColumns names = format.columns.value_or(PromptColumns{});
    for (const auto& [column, name] :
         {std::pair{AlpacaColumn::instruction, names.instruction}, {AlpacaColumn::output, names.output}}) {
      if (present.contains(column)) continue;
      throw InputError("{}: {} is missing, which {} needs; {}", origin, in_quotes(name),
                       format.columns ? "the dataset's type" : "'type: alpaca'",
                       row.contains("messages") || row.contains("conversations")
                           ? "for chats, write 'type: chat_template'"
                           : "rename the column that holds it");
    }
    system = only_text(AlpacaColumn::system);
    last = {only_text(AlpacaColumn::instruction), joined_inputs(), only_text(AlpacaColumn::output)};
    for (const auto& [name, text] : texts_[AlpacaColumn::reasoning]) {
      report_unless_in(last.output, name, text);
    }
    if (!last.input.empty() && format.format.find("{input}") == std::string::npos) {
      findings.push_back({Finding::Kind::unused_column, names.input});
    }
    // As in LLaMA-Factory, a row's system text takes the place of Alpaca's first sentences. As in axolotl, a
    // column that the format names does so even where it is empty.
    if (system.empty() && !(format.columns && present.contains(AlpacaColumn::system))) {
      system = last.input.empty() ? format.no_input_system_prompt : format.system_prompt;
    }
  }

  std::string system;
  std::vector<Exchange> history;
  Exchange last;
  Findings findings;

 private:
  void report_unless_in(const std::string& used, const std::string& name, const std::string& text) {
    if (used.find(trim(text)) == std::string::npos) findings.push_back({Finding::Kind::lost_column, name});
  }

  std::string only_text(AlpacaColumn column) {
    const auto& texts = texts_[column];
    for (const auto& [name, text] : texts) report_unless_in(texts.front().second, name, text);
    return texts.empty() ? "" : texts.front().second;
  }

  std::string joined_inputs() {
    std::vector<std::string> inputs;
    for (const auto& [name, text] : texts_[AlpacaColumn::input]) {
      if (std::ranges::count(inputs, text) == 0) inputs.push_back(text);
    }
    return fmt::to_string(fmt::join(inputs, "\n\n"));
  }

  // The name and text of each matching column, with the standard name first.
  std::map<AlpacaColumn, std::list<std::pair<std::string, std::string>>> texts_;
};

std::string alpaca_prompt(const Exchange& exchange, const PromptFormat& format) {
  return fill_format(exchange.input.empty() ? format.no_input_format : format.format,
                     {{"instruction", exchange.instruction}, {"input", exchange.input}});
}

}  // namespace

EncodedRow encode_alpaca_row(const Json& row, const std::string& origin, const DatasetSource& source,
                             Tokenizer& tokenizer) {
  const PromptFormat& format = source.prompt;
  AlpacaRow alpaca(row, origin, format);
  if (alpaca.last.output.empty()) return {.findings = std::move(alpaca.findings)};
  EncodedRow encoded{.tokens = tokenizer.prefix(), .findings = std::move(alpaca.findings)};
  std::string lead =
      alpaca.system.empty() ? "" : fill_format(format.system_format, {{"system", alpaca.system}});
  alpaca.history.push_back(alpaca.last);
  for (const Exchange& exchange : alpaca.history) {
    tokenizer.encode(std::exchange(lead, format.separator) + alpaca_prompt(exchange, format), encoded.tokens);
    const size_t prompt_end = encoded.tokens.size();
    append_whole_text(tokenizer, format.output_prefix + exchange.output, encoded.tokens);
    if (!source.train_on_inputs) encoded.labels.resize(prompt_end, ignored_label);
    encoded.labels.insert(encoded.labels.end(), encoded.tokens.begin() + std::ssize(encoded.labels),
                          encoded.tokens.end());
  }
  return encoded;
}

}  // namespace zrun
