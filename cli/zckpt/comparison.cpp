#include <fmt/ranges.h>

#include <cstring>

#include "cli/zckpt/tools.h"

namespace zrun::tools {
namespace {

struct ValueDifference {
  int64_t differing = 0;
  int64_t not_finite = 0;  // How many of the differences are NaN or infinite.
  double largest = 0;      // The largest finite difference.

  void add(std::span<const float> first, std::span<const float> second) {
    if (std::memcmp(first.data(), second.data(), first.size_bytes()) == 0) return;
    for (size_t i = 0; i < first.size(); ++i) {
      if (first[i] == second[i] || (std::isnan(first[i]) && std::isnan(second[i]))) continue;
      ++differing;
      const double distance = std::abs(double{first[i]} - double{second[i]});
      if (std::isfinite(distance)) {
        largest = std::max(largest, distance);
      } else {
        ++not_finite;
      }
    }
  }

  std::string text(int64_t elements) const {
    std::string result =
        fmt::format("{} of {} differ", format_count(differing), format_count(elements, "value"));
    if (differing > not_finite) result += fmt::format(", by up to {:.3g}", largest);
    if (not_finite > 0) {
      result += fmt::format("; {} NaN or infinite in one checkpoint", format_count(not_finite));
    }
    return result;
  }
};

// If the weights have different types, the fp32 master weights are compared, which they were rounded from.
std::vector<StateField> fields_to_compare(const Contents& first, const Contents& second) {
  const bool same_type = first.weight_type == second.weight_type;
  std::vector<StateField> fields;
  if (same_type) fields.push_back(proto::TensorPart::WEIGHTS);
  const bool has_state = first.has_moments && second.has_moments;
  if (!same_type || (has_state && (first.has_master || second.has_master))) {
    fields.push_back(proto::TensorPart::MASTER);
  }
  if (has_state) {
    fields.insert(fields.end(), {proto::TensorPart::EXP_AVG, proto::TensorPart::EXP_AVG_SQ});
  }
  return fields;
}

int64_t missed_updates(const SavedState& state) {
  double sum = 0;  // An integer sum could overflow on a damaged manifest.
  for (const proto::TensorRecord& tensor : state.manifest().tensors()) {
    sum += static_cast<double>(tensor.missed_updates());
  }
  return static_cast<int64_t>(std::min(sum, 0x1p62));
}

class Comparison {
 public:
  Comparison(SavedState& first, SavedState& second) : first_(first), second_(second) {}

  Report run(const Observer& observer) {
    const proto::Progress& first_progress = first_.manifest().progress();
    const proto::Progress& second_progress = second_.manifest().progress();
    compare_counter("step", first_progress.step(), second_progress.step());
    compare_counter("updates", first_progress.updates(), second_progress.updates());
    compare_counter("missed_updates", missed_updates(first_), missed_updates(second_));
    const Contents first(first_.manifest());
    const Contents second(second_.manifest());
    compare_counter("has_optimizer_state", first.has_moments ? 1 : 0, second.has_moments ? 1 : 0);
    compare_values(match_tensors(first, second), fields_to_compare(first, second), observer);

    const bool equal = differences_.empty();
    const std::vector<std::string> settings = differing_settings();
    if (!equal && !settings.empty()) {
      text_ += printable_line(fmt::format("their settings differ in {}", fmt::join(settings, ", "))) + "\n";
    }
    text_ += equal ? fmt::format("equal: step {}, {} in {}\n", first_progress.step(),
                                 format_count(first.parameters, "parameter"),
                                 format_count(std::ssize(first.tensors), "tensor"))
                   : fmt::format("different: {}\n", format_count(std::ssize(differences_), "difference"));
    return {
        text_, {{"equal", equal}, {"differences", differences_}, {"differing_settings", settings}}, equal};
  }

 private:
  void add(const std::string& line, OrderedJson difference) {
    text_ += printable_line(line) + "\n";
    differences_.push_back(std::move(difference));
  }

  void compare_counter(std::string_view name, int64_t first, int64_t second) {
    if (first == second) return;
    add(fmt::format("{}: {} and {}", name, first, second),
        {{"field", name}, {"first", first}, {"second", second}});
  }

  // Returns the tensors that have the same name and shape in both checkpoints.
  std::vector<TensorInfo> match_tensors(const Contents& first, const Contents& second) {
    const auto add_shapes = [&](const std::string& name, const std::string& remark, OrderedJson first_shape,
                                OrderedJson second_shape) {
      add(name + ": " + remark, {{"tensor", name},
                                 {"field", "shape"},
                                 {"first", std::move(first_shape)},
                                 {"second", std::move(second_shape)}});
    };
    std::map<std::string, Shape> unmatched;
    for (const TensorInfo& tensor : second.tensors) unmatched[tensor.name] = tensor.shape;
    std::vector<TensorInfo> shared;
    for (const TensorInfo& tensor : first.tensors) {
      const auto match = unmatched.extract(tensor.name);
      if (match.empty()) {
        add_shapes(tensor.name, "only in " + first_.folder().string(), tensor.shape, nullptr);
      } else if (match.mapped() != tensor.shape) {
        add_shapes(tensor.name, fmt::format("shapes {} and {}", tensor.shape, match.mapped()), tensor.shape,
                   match.mapped());
      } else {
        shared.push_back(tensor);
      }
    }
    for (const auto& [name, shape] : unmatched) {
      add_shapes(name, "only in " + second_.folder().string(), nullptr, shape);
    }
    return shared;
  }

  void compare_values(const std::vector<TensorInfo>& tensors, const std::vector<StateField>& fields,
                      const Observer& observer) {
    constexpr int64_t value_bytes = sizeof(float);
    int64_t total_bytes = 0;
    for (const TensorInfo& tensor : tensors) {
      total_bytes += tensor.elements() * std::ssize(fields) * value_bytes;
    }
    int64_t done_bytes = 0;
    std::vector<float> first_values(extent_elements);
    std::vector<float> second_values(extent_elements);
    for (const TensorInfo& tensor : tensors) {
      for (const StateField field : fields) {
        ValueDifference difference;
        for_each_chunk({0, tensor.elements()}, extent_elements, [&](Range chunk) {
          const std::span first = std::span(first_values).first(chunk.size());
          const std::span second = std::span(second_values).first(chunk.size());
          first_.read(tensor.name, field, chunk.begin, first);
          second_.read(tensor.name, field, chunk.begin, second);
          difference.add(first, second);
          observer.progress("comparing", done_bytes += chunk.size() * value_bytes, total_bytes);
        });
        if (difference.differing == 0) continue;
        add(fmt::format("{} {}: {}", tensor.name, field_name(field), difference.text(tensor.elements())),
            {{"tensor", tensor.name},
             {"field", field_name(field)},
             {"elements", tensor.elements()},
             {"differing", difference.differing},
             {"not_finite", difference.not_finite},
             {"largest_difference", difference.largest}});
      }
    }
  }

  std::vector<std::string> differing_settings() const {
    std::map<std::string, std::string> first;
    for (const proto::Setting& setting : first_.manifest().run().settings()) {
      first[setting.name()] = setting.value();
    }
    std::vector<std::string> names;
    for (const proto::Setting& setting : second_.manifest().run().settings()) {
      const auto match = first.find(setting.name());
      if (match != first.end() && match->second != setting.value()) names.push_back(setting.name());
    }
    return names;
  }

  SavedState& first_;
  SavedState& second_;
  std::string text_;
  OrderedJson differences_ = OrderedJson::array();
};

}  // namespace

Report compare(FileSystem& files, const Path& first_folder, const Path& second_folder,
               const Observer& observer) {
  require_checkpoint(files, second_folder);  // Fail now, because verifying the first may take minutes.
  const std::unique_ptr<SavedState> first = open_for_values(files, first_folder, observer);
  const std::unique_ptr<SavedState> second = open_for_values(files, second_folder, observer);
  return Comparison(*first, *second).run(observer);
}

}  // namespace zrun::tools
