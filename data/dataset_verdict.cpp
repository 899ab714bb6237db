#include "data/dataset_report.h"

#include <fmt/ranges.h>

#include "core/json.h"
#include "core/text.h"

namespace zrun {
namespace {

using Kind = Finding::Kind;
using Tally = DatasetReport::Tally;

// A problem in fewer than 0.1% of the rows is reported, but does not stop the run.
bool is_stray(int64_t rows, const DatasetReport& report) { return rows * 1000 < report.rows_read; }

std::string yaml_text(const std::string& text) {
  const auto is_plain = [](char letter) {
    return std::isalpha(static_cast<unsigned char>(letter)) != 0 || letter == '_';
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  return printable_line(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string describe_omission(const Finding& omission, const Tally& tally) {
  const std::string name = in_quotes(omission.name);
  switch (omission.kind) {
    case Kind::lost_turn:
      return fmt::format("the chat template leaves out {} with the role {}",
                         format_count(tally.count, "turn"), name);
    case Kind::lost_part:
      return fmt::format("the chat template leaves out all or some of the {} of {}", name,
                         format_count(tally.count, "turn"));
    case Kind::invalid_row: return format_count(tally.rows, "row") + " dropped as invalid";
    case Kind::lost_key:
      return fmt::format("the key {} is not used, and appears in {} without content", name,
                         format_count(tally.count, "turn"));
    case Kind::lost_media:
      return fmt::format("zrun trains on text, and cannot use {} of the type {}",
                         format_count(tally.count, "content part"), name);
    case Kind::lost_weight:
      return fmt::format(
          "zrun trains a turn fully or not at all, and cannot use a {} other than 0 or 1 in {}", name,
          format_count(tally.count, "turn"));
    default:
      return fmt::format("the prompt has no place for the column {} of {}", name,
                         format_count(tally.rows, "row"));
  }
}

std::string remedy_for(const Finding& omission) {
  switch (omission.kind) {
    case Kind::lost_turn:
      if (omission.name == "system") {
        return "merge that text into another message, or choose another chat_template";
      }
      if (omission.name == "user" || omission.name == "assistant") break;
      return fmt::format(
          "map the role to one that the template knows, as in 'roles: {{user: [{}]}}', or choose another "
          "chat_template",
          yaml_text(omission.name));
    case Kind::lost_key:
      return fmt::format("if that is their text, set 'message_property_mappings: {{content: {}}}'",
                         yaml_text(omission.name));
    case Kind::lost_media: return "remove those rows from the data";
    case Kind::lost_weight: return "set the weights to 0 or 1";
    case Kind::lost_column:
      return omission.name.starts_with("system") ? "give each row one system message, not a column as well"
                                                 : "move its text into the output";
    default: break;
  }
  return "set chat_template_jinja to a template that renders it";
}

// Returns null if no row is invalid, or if the config allows invalid rows.
const Tally* find_invalid_rows(const DatasetSource& source, const DatasetReport& report) {
  const Finding invalid{Kind::invalid_row, std::string(invalid_rows_name)};
  const auto found = report.tallies().find(invalid);
  return found != report.tallies().end() && drops_row(invalid, source) ? &found->second : nullptr;
}

[[noreturn]] void refuse_invalid_rows(const Tally& invalid, const DatasetReport& report) {
  if (invalid.rows == report.rows_read) throw InputError("{}", invalid.first_row);
  throw InputError(
      "{}\nOf the {} read, {} cannot be used. To train without such rows, add 'allow_dropped: [{}]' to the "
      "dataset",
      invalid.first_row, format_count(report.rows_read, "row"), format_count(invalid.rows),
      invalid_rows_name);
}

void require_few_omissions(const DatasetSource& source, const DatasetReport& report) {
  const int64_t rows = report.count(Kind::dropped_for_omission);
  if (rows == 0 || is_stray(rows, report)) return;
  std::vector<std::string> lines;
  std::set<std::string> names;
  for (const std::string& name : source.allow_dropped) names.insert(yaml_text(name));
  for (const auto& [finding, tally] : report.tallies()) {
    if (!drops_row(finding, source) || finding.kind == Kind::invalid_row) continue;
    lines.push_back(fmt::format("  {}, first at {}; {}", describe_omission(finding, tally), tally.first_row,
                                remedy_for(finding)));
    names.insert(yaml_text(finding.name));
  }
  throw InputError(
      "{}: {} of {} would lose part of their content:\n{}\nTo train on what is left, add 'allow_dropped: "
      "[{}]' to the dataset",
      source.label(), format_count(rows), format_count(report.rows_read, "row"), fmt::join(lines, "\n"),
      fmt::join(names, ", "));
}

std::string advice_for_dropped_rows(const DatasetSource& source, const DatasetReport& report,
                                    int64_t too_long) {
  const int64_t without_target = report.count(Kind::without_target);
  if (too_long > without_target) return "raise sequence_len, or set excess_length_strategy: truncate";
  if (without_target == 0) {
    if (source.shard.count > 1) return "lower its 'shards'";
    return source.split.is_sliced() ? "check its split" : "check the file or take it out of 'datasets'";
  }
  if (report.count(Kind::truncated) * 2 >= without_target) {
    return "raise sequence_len, so that the answers are not cut off";
  }
  if (report.count(Kind::unmarked_answer) * 2 >= without_target) {
    return "put the answers inside the chat template's {% generation %} blocks";
  }
  switch (source.type) {
    case RowType::chat:
      return "check that its messages have a role of roles_to_train (map others with 'roles'), content, and "
             "no flag or "
             "weight that leaves them untrained";
    case RowType::alpaca: return "check that its rows have an output";
    case RowType::prompt_completion: return "check that its rows have a completion";
    case RowType::segments: return "check that its rows have a segment whose label is true";
    case RowType::completion: return "check that its rows have text";
    case RowType::tokenized: break;
  }
  return "check that its rows have labels other than -100";
}

void require_most_rows(const DatasetSource& source, const DatasetReport& report) {
  const int64_t too_long = report.count(Kind::too_long);
  if (report.samples == 0) {
    throw InputError("{}; nothing is left to train on, so {}", summarize(source, report),
                     advice_for_dropped_rows(source, report, too_long));
  }
  // Long texts are split into samples, so only empty ones are dropped.
  if (source.type == RowType::completion || source.allow_dropped.contains("rows")) return;
  const int64_t unchosen_long = source.drops_long_rows ? 0 : too_long;
  const int64_t unchosen =
      unchosen_long + report.count(Kind::without_target) + report.count(Kind::dropped_for_omission);
  if (unchosen * 2 <= report.rows_read) return;
  throw InputError("{}. That drops more than half of its {}: {}. To train on the rest, {}",
                   summarize(source, report), format_count(report.rows_read, "row"),
                   advice_for_dropped_rows(source, report, unchosen_long),
                   unchosen_long * 2 > unchosen ? "set excess_length_strategy: drop"
                                                : "add 'allow_dropped: [rows]' to the dataset");
}

std::string describe_finding(const Finding& finding, const Tally& tally) {
  const std::string rows = format_count(tally.rows, "row");
  const std::string turns = format_count(tally.count, "turn");
  const std::string name = in_quotes(finding.name);
  if (finding.is_omission()) {
    return fmt::format("{} (first at {})", describe_omission(finding, tally), tally.first_row);
  }
  switch (finding.kind) {
    case Kind::stripped_part:
      return fmt::format("the template strips the {} of {}, by design", finding.name,
                         format_count(tally.count, "earlier turn"));
    case Kind::untrained_part:
      return fmt::format("the template leaves out some {} of {}", finding.name,
                         format_count(tally.count, "untrained turn"));
    case Kind::ignored_tools: return fmt::format("the template leaves out the tool definitions of {}", rows);
    case Kind::other_role: return fmt::format("{} with the role {}, not trained", turns, name);
    case Kind::empty_answer: return format_count(tally.count, "empty answer");
    case Kind::empty_prompt: return format_count(tally.count, "empty prompt");
    case Kind::unmarked_answer:
      return fmt::format("{} outside the template's generation blocks, not trained",
                         format_count(tally.count, "answer"));
    default: return "";
  }
}

std::vector<std::string> names_of_kind(const DatasetReport& report, Kind kind) {
  std::vector<std::string> names;
  for (const auto& [finding, tally] : report.tallies()) {
    if (finding.kind == kind) names.push_back(in_quotes(finding.name));
  }
  return names;
}

}  // namespace

std::string summarize(const DatasetSource& source, const DatasetReport& report) {
  std::string kept = fmt::format("{}: {}, {}", source.label(), format_count(report.samples, "row"),
                                 format_count(report.tokens, "token"));
  if (source.type != RowType::tokenized && source.type != RowType::completion) {
    kept += fmt::format(", {} trained", format_count(report.targets));
  }
  std::vector<std::string> clauses{kept};
  const auto mention = [&](int64_t count, std::string_view noun, std::string_view fate) {
    if (count > 0) clauses.push_back(fmt::format("{} {}", format_count(count, noun), fate));
  };
  mention(report.count(Kind::too_long), "row", "dropped as longer than sequence_len");
  mention(report.count(Kind::truncated), "row", "cut to sequence_len");
  mention(report.count(Kind::without_target), "row", "dropped for having no target");
  mention(report.count(Kind::dropped_for_omission), "row", "dropped for a part that would be lost");
  for (const auto& [finding, tally] : report.tallies()) {
    if (std::string clause = describe_finding(finding, tally); !clause.empty()) {
      clauses.push_back(std::move(clause));
    }
  }
  mention(report.count(Kind::open_turn) + report.count(Kind::endless_turn) +
              report.count(Kind::spelled_out_stop) + report.count(Kind::cut_turn),
          "trained turn", "without an end-of-turn token");
  if (source.type == RowType::chat && !source.chat.training_field.empty() &&
      report.count(Kind::has_flag) == 0) {
    clauses.push_back("no message has the flag " + in_quotes(source.chat.training_field));
  }
  for (const auto& [kind, title] :
       {std::pair{Kind::ignored_key, "unused message keys"}, {Kind::unused_column, "unused columns"}}) {
    const std::vector<std::string> names = names_of_kind(report, kind);
    if (!names.empty()) clauses.push_back(fmt::format("{}: {}", title, fmt::join(names, ", ")));
  }
  return fmt::to_string(fmt::join(clauses, "; "));
}

void refuse_many_invalid_rows(const DatasetSource& source, const DatasetReport& report) {
  const Tally* invalid = find_invalid_rows(source, report);
  if (invalid != nullptr && invalid->rows * 2 > report.rows_read) refuse_invalid_rows(*invalid, report);
}

void require_enough_kept(const DatasetSource& source, const DatasetReport& report) {
  if (const Tally* invalid = find_invalid_rows(source, report);
      invalid != nullptr && !is_stray(invalid->rows, report)) {
    refuse_invalid_rows(*invalid, report);
  }
  require_few_omissions(source, report);
  require_most_rows(source, report);
}

std::string explain_missing_stop(const DatasetSource& source, const DatasetReport& report) {
  const bool none_ends = report.count(Kind::ended_turn) == 0;
  const auto explain = [&](const std::string& cause) {
    return fmt::format(
        "{}: the model would not learn to stop, because {}. If that is intended, set train_on_eos: none",
        source.label(), cause);
  };
  for (const auto& [finding, tally] : report.tallies()) {
    if (!none_ends && is_stray(tally.rows, report)) continue;
    const std::string ending =
        fmt::format("the template ends {} with {} (first at {})", format_count(tally.count, "trained turn"),
                    in_quotes(finding.name), tally.first_row);
    if (finding.kind == Kind::endless_turn) {
      return explain(ending + ", and generate() does not stop at that token; add it to eot_tokens");
    }
    if (finding.kind == Kind::spelled_out_stop) {
      return explain(
          ending +
          ", but the tokenizer splits that into ordinary tokens; declare it in "
          "added_tokens_decoder of tokenizer_config.json, with 'normalized' and 'single_word' false");
    }
  }
  if (!none_ends) return "";
  for (const auto& [finding, tally] : report.tallies()) {
    if (finding.kind != Kind::open_turn) continue;
    const std::string& closing = finding.name;
    constexpr std::string_view remedy = "a chat template that writes {{ eos_token }} after each answer";
    if (closing.empty()) {
      return explain(fmt::format("the template writes nothing after an answer; use {}", remedy));
    }
    return explain(fmt::format(
        "the template ends a turn with {}, which is ordinary text to this model's tokenizer; make that the "
        "eos_token under special_tokens, or use {}",
        in_quotes(closing), remedy));
  }
  return report.count(Kind::cut_turn) > 0 ? explain("all trained turns are cut off; raise sequence_len") : "";
}

}  // namespace zrun
