#include "compute/check/conformance.h"

#include <cstring>

#include "compute/check/trial.h"

namespace zrun::check {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

// Guard bytes. Around an input, NaN (or the index -1) exposes a stray read. Around an output, 0.01 exposes a
// stray addition.
constexpr std::byte input_guard{0xff};
constexpr std::byte output_guard{0x3c};

// In elements.
struct Placement {
  int64_t margin;  // At each end.
  int64_t stride;
};

Placement placement_of(View view, int64_t columns, int64_t serial) {
  switch (view) {
    // Consecutive tensors get different strides, which exposes a kernel that mixes them up.
    case View::padded: return {8, round_up(columns, 8) + (8 * (1 + (serial % 5)))};
    case View::odd_stride: return {8, round_up(columns, 2) + 1};
    case View::offset: return {1, columns};
    case View::whole: break;
  }
  return {0, columns};
}

// A row of `view` in a copy of the allocation that starts at `first`.
std::span<std::byte> row_in(std::span<std::byte> copy, const std::byte* first, const Tensor& view,
                            int64_t row) {
  return copy.subspan(view.row<std::byte>(row) - first, stored_bytes(view.type, view.columns));
}

void decode_row(DType type, std::span<const std::byte> bytes, std::span<float> values) {
  if (type != DType::i32) return decode_floats(type, bytes, values);
  std::vector<int32_t> indices(values.size());
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(indices)).begin());
  std::ranges::transform(indices, values.begin(), [](int32_t index) { return static_cast<float>(index); });
}

bool same_bytes(std::span<const std::byte> first, std::span<const std::byte> second) {
  return first.size() == second.size() &&
         (first.empty() || std::memcmp(first.data(), second.data(), first.size()) == 0);
}

Outcome compare_output(const Output& got, const Output& want) {
  expect(got.name == want.name && got.values.size() == want.values.size(), "results of one case");
  const auto count = static_cast<double>(std::max<size_t>(want.values.size(), 1));
  double squares = 0;
  for (const double value : want.values) squares += value * value;
  // If the expected values are all zero, errors are absolute.
  const double typical = squares > 1e-20 ? std::sqrt(squares / count) : 1;

  double squared_errors = 0;
  double worst_error = 0;
  int64_t worst = 0;
  for (int64_t i = 0; i < std::ssize(want.values) && !std::isnan(worst_error); ++i) {
    const double wanted = want.values[i];
    const double difference = std::abs(got.values[i] - wanted);
    const double error = difference / std::max(std::abs(wanted), want.tolerance.floor * typical);
    squared_errors += difference * difference;
    if (error <= worst_error) continue;
    worst_error = error;
    worst = i;
  }
  const int64_t columns = std::max<int64_t>(want.columns, 1);
  return {.error = std::max(worst_error, std::sqrt(squared_errors / count) / typical),
          .tolerance = want.tolerance.relative,
          .output = fmt::format("{}[{}, {}]", want.name, worst / columns, worst % columns)};
}

double share_of_tolerance(const Outcome& outcome) {
  if (outcome.error == 0) return 0;
  return std::isnan(outcome.error) || outcome.tolerance == 0 ? infinity : outcome.error / outcome.tolerance;
}

std::vector<float> not_numbers(Form form) {
  return std::vector(form.rows * form.columns, std::numeric_limits<float>::quiet_NaN());
}

}  // namespace

Tensor Trial::input(std::string_view name, Form form, std::span<const float> values) {
  return make(name, form, Role::input, exact, values);
}

Tensor Trial::updated(std::string_view name, Form form, std::optional<Tolerance> tolerance,
                      std::span<const float> values) {
  return make(name, form, Role::output, tolerance.value_or(tolerance_of(form.type)), values);
}

Tensor Trial::indices(std::string_view name, const std::vector<int32_t>& values) {
  return place(name, {DType::i32, 1, std::ssize(values)}, Role::input, exact,
               std::as_bytes(std::span(values)));
}

Tensor Trial::output(std::string_view name, Form form, std::optional<Tolerance> tolerance) {
  return updated(name, form, tolerance, not_numbers(form));
}

Tensor Trial::output_indices(std::string_view name, int64_t count) {
  return place(name, {DType::i32, 1, count}, Role::output, exact,
               std::vector(stored_bytes(DType::i32, count), output_guard));
}

Tensor Trial::workspace(std::string_view name, Form form, std::span<const float> values) {
  return make(name, form, Role::workspace, exact, values.empty() ? not_numbers(form) : values);
}

Tensor Trial::make(std::string_view name, Form form, Role role, Tolerance tolerance,
                   std::span<const float> values) {
  const int64_t count = form.rows * form.columns;
  std::vector<std::byte> bytes(stored_bytes(form.type, count));
  encode_floats(form.type, values.empty() ? bench_.random_values(count) : values, bytes);
  return place(name, form, role, tolerance, bytes);
}

Tensor Trial::place(std::string_view name, Form form, Role role, Tolerance tolerance,
                    std::span<const std::byte> bytes) {
  const bool is_view =
      traits_of(form.type).block_elements == 1 && only_record_.value_or(records_.size()) == records_.size();
  const auto [margin, stride] =
      placement_of(is_view ? view_ : View::whole, form.columns, std::ssize(records_));
  const Tensor allocation =
      bench_.allocate(form.type, 1, std::max<int64_t>((2 * margin) + (form.rows * stride), 1));
  const Tensor view{allocation.data + stored_bytes(form.type, margin), form.type, form.rows, form.columns,
                    stride};
  std::vector before(allocation.bytes(), role == Role::input ? input_guard : output_guard);
  for (int64_t row = 0; row < form.rows; ++row) {
    const std::span to = row_in(before, allocation.data, view, row);
    std::copy_n(bytes.data() + (row * to.size()), to.size(), to.data());
  }
  bench_.stream().upload(before, allocation);
  records_.push_back({std::string(name), role, tolerance, allocation, view, std::move(before)});
  return view;
}

void Trial::perform_with_all_as(View view, const std::function<void(Trial&)>& perform) {
  view_ = view;
  only_record_.reset();
  perform(*this);
}

void Trial::perform_with_each_as(View view, const std::function<void(Trial&)>& perform) {
  view_ = view;
  size_t tensors = 1;  // Known after the first iteration.
  for (size_t chosen = 0; chosen < tensors; ++chosen) {
    const size_t first = records_.size();
    only_record_ = first + chosen;
    perform(*this);
    tensors = records_.size() - first;
    const std::string prefix = fmt::format("with only {} in that layout, ", records_[first + chosen].name);
    for (Record& record : std::span(records_).subspan(first)) record.name.insert(0, prefix);
  }
}

Results Trial::results() {
  Results results;
  for (Record& record : records_) {
    const Tensor& view = record.view;
    const bool compared = record.role == Role::output;
    std::vector<std::byte> after = bench_.download(record.allocation);
    std::vector<float> values(compared ? view.elements() : 0);
    for (int64_t row = 0; record.role != Role::input && row < view.rows; ++row) {
      const std::span written = row_in(after, record.allocation.data, view, row);
      if (compared) {
        decode_row(view.type, written, std::span(values).subspan(row * view.columns, view.columns));
      }
      // With the rows put back, any difference that is left is a stray write.
      std::ranges::copy(row_in(record.before, record.allocation.data, view, row), written.begin());
    }
    if (!same_bytes(after, record.before)) {
      results.stray_write =
          record.name + (record.role == Role::input ? " (an input, changed)" : " (overrun)");
    }
    if (compared) results.outputs.push_back({record.name, view.columns, record.tolerance, std::move(values)});
  }
  return results;
}

Results run_case(const Case& which, Bench& bench) {
  bench.clear();
  Trial trial(bench);
  which.perform(trial);
  return trial.results();
}

Outcome compare(const Results& got, const Results& want) {
  expect(!want.outputs.empty() && got.outputs.size() == want.outputs.size(), "results of one case");
  if (!got.stray_write.empty()) return {infinity, 0, got.stray_write};
  if (!want.stray_write.empty()) return {infinity, 0, "in the reference, " + want.stray_write};
  std::vector<Outcome> outcomes(want.outputs.size());
  std::ranges::transform(got.outputs, want.outputs, outcomes.begin(), compare_output);
  return *std::ranges::max_element(outcomes, {}, share_of_tolerance);
}

Outcome compare(const Case& which, Bench& tested, Bench& reference) {
  const Results got = run_case(which, tested);
  return compare(got, run_case(which, reference));
}

}  // namespace zrun::check
