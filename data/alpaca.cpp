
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

// Spreadsheets and pandas store an answer such as 42 as a number.
std::string text_of_cell(const Json& value, std::string_view column, const std::string& origin) {
  if (value.is_structured()) {
    throw InputError("{}: {} must be a string, not {}", origin, in_quotes(column), describe(value));
  }
  return value.is_string() ? value.get<std::string>() : value.dump();
}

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
  AlpacaRow(const Json& row, const std::string& origin) {
    const JsonFields fields(row, origin);
    std::set<AlpacaColumn> present;
    for (const auto& [name, value] : row.items()) {
      const AlpacaColumn column = alpaca_column(name);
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
    for (const auto& [column, name] :
         {std::pair{AlpacaColumn::instruction, "instruction"}, {AlpacaColumn::output, "output"}}) {
      if (present.contains(column)) continue;
      throw InputError("{}: '{}' is missing, which 'type: alpaca' needs; {}", origin, name,
                       row.contains("messages") || row.contains("conversations")
                           ? "for chats, write 'type: chat_template'"
                           : "rename the column that holds it");
    }
    system = only_text(AlpacaColumn::system);
    last = {only_text(AlpacaColumn::instruction), joined_inputs(), only_text(AlpacaColumn::output)};
    for (const auto& [name, text] : texts_[AlpacaColumn::reasoning]) {
      report_unless_in(last.output, name, text);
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

// The format of Stanford Alpaca, which models that were trained on it expect to the letter. System text
// takes the place of its first sentences, as in LLaMA-Factory.
std::string alpaca_preamble(const AlpacaRow& row) {
  if (!row.system.empty()) return row.system;
  return fmt::format(
      "Below is an instruction that describes a task{}. Write a response that appropriately completes the "
      "request.",
      row.last.input.empty() ? "" : ", paired with an input that provides further context");
}

std::string alpaca_prompt(const Exchange& exchange) {
  return fmt::format("\n\n### Instruction:\n{}\n\n{}### Response:\n", exchange.instruction,
                     exchange.input.empty() ? "" : fmt::format("### Input:\n{}\n\n", exchange.input));
}

}  // namespace

EncodedRow encode_alpaca_row(const Json& row, const std::string& origin, const DatasetSource& source,
                             Tokenizer& tokenizer) {
  AlpacaRow alpaca(row, origin);
  if (alpaca.last.output.empty()) return {.findings = std::move(alpaca.findings)};
  EncodedRow encoded{.tokens = tokenizer.prefix(), .findings = std::move(alpaca.findings)};
  std::string preamble = alpaca_preamble(alpaca);
  alpaca.history.push_back(alpaca.last);
  for (const Exchange& exchange : alpaca.history) {
    tokenizer.encode(std::exchange(preamble, "") + alpaca_prompt(exchange), encoded.tokens);
    const size_t prompt_end = encoded.tokens.size();
    append_whole_text(tokenizer, exchange.output, encoded.tokens);
    if (!source.train_on_inputs) encoded.labels.resize(prompt_end, ignored_label);
    encoded.labels.insert(encoded.labels.end(), encoded.tokens.begin() + std::ssize(encoded.labels),
                          encoded.tokens.end());
  }
  return encoded;
}

}  // namespace zrun
