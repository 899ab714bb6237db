#include "checkpoint/resizing.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numbers>
#include <ranges>

#include "checkpoint/model_files.h"
#include "core/random.h"
#include "core/text.h"
#include "core/text_file.h"

namespace zrun {
namespace {

// The Box-Muller transform.
double draw_standard_normal(uint64_t key, int64_t element) {
  const auto [first, second] = random_bits(key, static_cast<uint32_t>(element));
  return std::sqrt(-2 * std::log((first + 0.5) * 0x1p-32)) *
         std::cos(2 * std::numbers::pi * second * 0x1p-32);
}

// The rows of a stored tensor, followed by any number of new ones.
class ExtendedRows {
 public:
  ExtendedRows(WeightFiles stored, std::string name, const StoredTensor& tensor,
               std::optional<float> deviation)
      : stored_(std::move(stored)),
        name_(std::move(name)),
        type_(tensor.type.value_or(DType::f32)),
        rows_(tensor.shape[0]),
        columns_(TensorInfo{.shape = tensor.shape}.elements() / rows_),
        deviation_(deviation) {}

  void read_bytes(int64_t first_byte, std::span<std::byte> bytes) {
    const int64_t old_bytes =
        std::clamp<int64_t>(stored_bytes(type_, rows_ * columns_) - first_byte, 0, std::ssize(bytes));
    if (old_bytes > 0) stored_.read_bytes(name_, first_byte, bytes.first(old_bytes));
    if (old_bytes == std::ssize(bytes)) return;
    std::vector<float> values((std::ssize(bytes) - old_bytes) / element_bytes(type_));
    fill_new((first_byte + old_bytes) / element_bytes(type_), values);
    encode_floats(type_, values, bytes.subspan(old_bytes));
  }

 private:
  void fill_new(int64_t element, std::span<float> values) {
    if (deviation_) {
      // The run's seed is left out, so that a merge need not know it.
      const uint64_t key = random_key(0, RandomPurpose::initial_weights, 0, name_);
      for (float& value : values) {
        value = static_cast<float>(*deviation_ * draw_standard_normal(key, element++));
      }
      return;
    }
    std::call_once(has_sums_, [this] { sum_rows(); });
    for (float& value : values) {
      value = static_cast<float>(sums_[element++ % columns_] / static_cast<double>(rows_));
    }
  }

  void sum_rows() {
    sums_.assign(columns_, 0);
    std::vector<float> values;
    for_each_chunk({0, rows_}, ceil_div(256 * kibi, columns_), [&](Range rows) {
      values.resize(rows.size() * columns_);
      stored_.read(name_, rows.begin * columns_, values);
      for (int64_t row = 0; row < rows.size(); ++row) {
        for (int64_t column = 0; column < columns_; ++column) {
          sums_[column] += values[(row * columns_) + column];
        }
      }
    });
  }

  WeightFiles stored_;
  std::string name_;
  DType type_;
  int64_t rows_;
  int64_t columns_;
  std::optional<float> deviation_;
  // Only the ranks that hold a new row need the sums.
  std::once_flag has_sums_;
  std::vector<double> sums_;
};

}  // namespace

bool has_token_rows(std::string_view tensor) {
  constexpr auto endings = std::to_array<std::string_view>(
      {"embed_tokens.weight", "lm_head.weight", "lm_head.bias", "embed_in.weight", "embed_out.weight",
       "wte.weight", "word_embeddings.weight"});
  return std::ranges::any_of(endings, [&](std::string_view ending) { return tensor.ends_with(ending); });
}

WeightFiles resize_vocabulary(const WeightFiles& stored, int64_t stored_rows, const Resizing& resizing) {
  WeightFiles view = stored;
  for (const auto& [name, shape] : stored.shapes()) {
    if (!has_token_rows(name) || TensorInfo{.shape = shape}.elements() == 0 || shape.empty() ||
        shape[0] != stored_rows) {
      continue;
    }
    stored.require(std::array{TensorInfo{name, shape}});
    // As in transformers, a bias is never random.
    const bool is_zero = resizing.deviation && shape.size() == 1;
    const auto rows = std::make_shared<ExtendedRows>(stored, name, *stored.find(name),
                                                     is_zero ? std::optional(0.0F) : resizing.deviation);
    view.set_rows(name, resizing.rows, std::bind_front(&ExtendedRows::read_bytes, rows));
  }
  return view;
}

void set_vocabulary_size(std::string& config_text, int64_t rows) {
  Json config = parse_json(config_text, config_name);
  if (config.value("vocab_size", Json(rows)) == rows) return;
  config["vocab_size"] = rows;
  // transformers cannot build an embedding whose padding row is missing.
  if (const Json pad = config.value("pad_token_id", Json()); pad.is_number() && pad >= rows) {
    config["pad_token_id"] = nullptr;
  }
  config_text = config.dump(2) + "\n";
}

std::string resized_base_record(std::string_view digest, const Resizing& resizing) {
  return fmt::format("3 {} {} {}\n", digest, resizing.rows,
                     resizing.deviation ? fmt::to_string(*resizing.deviation) : "mean");
}

std::optional<Resizing> parse_resized_base_record(std::string_view record) {
  constexpr int64_t most_rows = int64_t{1} << 24;
  std::vector<std::string_view> words;
  for (const auto word : std::views::split(trim(record), ' ')) words.emplace_back(word.begin(), word.end());
  if (words.size() != 4 || words[0] != "3") return std::nullopt;
  Resizing resizing{.rows = parse_number<int64_t>(words[2]).value_or(0)};
  if (resizing.rows < 1 || resizing.rows > most_rows) return std::nullopt;
  if (words[3] == "mean") return resizing;
  resizing.deviation = parse_number<float>(words[3]);
  return resizing.deviation >= 0 ? std::optional(resizing) : std::nullopt;
}

std::optional<std::string> read_base_record(FileSystem& files, const Path& adapter_folder) {
  const Path path = adapter_folder / base_fingerprint_name;
  return files.exists(path) ? std::optional(read_text_file(path, kibi)) : std::nullopt;
}

}  // namespace zrun
