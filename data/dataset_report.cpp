#include "data/dataset_report.h"

#include "core/json.h"

namespace zrun {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Finding, kind, name)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DatasetReport::Tally, count, rows, first_row)

DatasetReport DatasetReport::parse(std::string_view serialized) {
  const Json fields = Json::parse(serialized);
  DatasetReport report;
  std::tie(report.rows_read, report.samples, report.tokens, report.targets) =
      fields.at("totals").get<std::tuple<int64_t, int64_t, int64_t, int64_t>>();
  fields.at("tallies").get_to(report.tallies_);
  return report;
}

std::string DatasetReport::serialize() const {
  const Json fields{{"totals", {rows_read, samples, tokens, targets}}, {"tallies", tallies_}};
  return fields.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void DatasetReport::add(Findings row_findings, const std::string& origin) {
  // Finding names come from the data and could differ in every row, so their number is capped.
  constexpr int64_t most_names = 32;
  constexpr size_t longest_name_bytes = 256;
  std::ranges::sort(row_findings);
  const Tally* previous = nullptr;
  for (Finding& finding : row_findings) {
    finding.name.resize(std::min(finding.name.size(), longest_name_bytes));
    if (!tallies_.contains(finding)) {
      const auto is_same_kind = [&](const auto& entry) { return entry.first.kind == finding.kind; };
      if (std::ranges::count_if(tallies_, is_same_kind) >= most_names) finding.name = "...";
    }
    Tally& tally = tallies_[finding];
    if (tally.count++ == 0) tally.first_row = origin;
    if (std::exchange(previous, &tally) != &tally) ++tally.rows;
  }
}

int64_t DatasetReport::count(Finding::Kind kind) const {
  int64_t sum = 0;
  for (const auto& [finding, tally] : tallies_) sum += finding.kind == kind ? tally.count : 0;
  return sum;
}

bool drops_row(const Finding& finding, const DatasetSource& source) {
  return finding.is_omission() && !source.allow_dropped.contains(finding.name);
}

}  // namespace zrun
