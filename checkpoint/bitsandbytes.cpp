#include "checkpoint/bitsandbytes.h"

#include <cmath>
#include <cstring>

#include "checkpoint/name_pattern.h"
#include "core/quantized_weights.h"
#include "core/random.h"
#include "core/text.h"

namespace zrun {
namespace {

constexpr std::string_view state_marker = ".quant_state.bitsandbytes__";
constexpr std::string_view use_unquantized =
    "zrun reads only bitsandbytes' NF4 with its default block sizes, so start from the model's unquantized "
    "weights";

// One weight's tensors: NAME has the codes, and NAME.absmax and the others have the scales.
class PackedWeight {
 public:
  PackedWeight(std::shared_ptr<const WeightFiles> files, std::string name, const std::string& state_name)
      : files_(std::move(files)), name_(std::move(name)) {
    const std::string origin = fmt::format("{} in {}", in_quotes(state_name), files_->folder().string());
    std::string text(std::min(files_->find(state_name)->bytes.size(), 4 * kibi), '\0');
    files_->read_bytes(state_name, 0, std::as_writable_bytes(std::span(text)));
    const Json json = parse_json(text, origin);
    read_state({json, origin});

    const int64_t groups = ceil_div(elements_, weight_group_elements);
    require("", ceil_div(elements_, 2));
    require_table(".quant_map", weight_levels.nf4);
    if (type_ != DType::nf4) {
      require(".absmax", stored_bytes(DType::f32, groups), "F32");
      return;
    }
    require(".absmax", groups, "U8");
    require(".nested_absmax", stored_bytes(DType::f32, ceil_div(elements_, nested_group_elements)), "F32");
    require_table(".nested_quant_map", weight_levels.scales);
  }

  // The weight as it was before it was quantized. Its offset in the file only keeps its place in the order.
  StoredTensor unpacked() const {
    StoredTensor tensor = unpacked_;
    tensor.bytes = Range{0, stored_bytes(tensor.type.value_or(DType::f32), elements_)}.shifted(
        files_->find(name_)->bytes.begin);
    return tensor;
  }

  QuantizedTensor quantized() const {
    return {type_, elements_, std::bind_front(&PackedWeight::read_blocks, *this)};
  }

 private:
  void read_state(const JsonFields& state) {
    if (state.text("quant_type") != "nf4") state.refuse_unsupported("quant_type", use_unquantized);
    if (state.required("blocksize") != weight_group_elements) {
      state.refuse_unsupported("blocksize", use_unquantized);
    }
    if (state.has("nested_blocksize")) {
      if (state.required("nested_blocksize") != nested_group_elements / weight_group_elements) {
        state.refuse_unsupported("nested_blocksize", use_unquantized);
      }
      if (!state.required("nested_offset").is_number()) state.reject("nested_offset", "a number");
      type_ = DType::nf4;
      offset_ = state.required("nested_offset").get<float>();
    }
    const std::string dtype = state.text("dtype");
    unpacked_ = dtype == "float32"   ? StoredTensor{"F32", DType::f32}
                : dtype == "float16" ? StoredTensor{"F16", DType::f16}
                                     : StoredTensor{"BF16", DType::bf16};
    const Shape& shape = unpacked_.shape = state.indices("shape", gibi);
    if (shape.size() != 2 || shape[0] * shape[1] > max_tensor_elements) {
      state.reject("shape", "that of a linear layer");
    }
    elements_ = shape[0] * shape[1];
  }

  // The codes may be stored as any type, and are then padded to a whole element of it.
  void require(std::string_view suffix, int64_t bytes, std::string_view stored_type = "") const {
    const std::string name = name_ + std::string(suffix);
    const StoredTensor* tensor = files_->find(name);
    if (tensor != nullptr && round_up(tensor->bytes.size(), 4) == round_up(bytes, 4) &&
        tensor->bytes.size() >= bytes && (stored_type.empty() || tensor->stored_type == stored_type)) {
      files_->check_crc(name);
      return;
    }
    throw InputError("{} in {} is missing or does not fit its quant_state; download the model again",
                     in_quotes(name), files_->folder().string());
  }

  // PyTorch's releases round the tables' entries differently.
  void require_table(std::string_view suffix, std::span<const float> expected) const {
    require(suffix, stored_bytes(DType::f32, std::ssize(expected)), "F32");
    const std::vector<float> table = read<float>(suffix, {0, std::ssize(expected)});
    if (std::ranges::equal(table, expected,
                           [](float a, float b) { return std::abs(a - b) <= 1e-6F * std::abs(b); })) {
      return;
    }
    throw InputError("{} in {} is not the usual table; {}", in_quotes(name_ + std::string(suffix)),
                     files_->folder().string(), use_unquantized);
  }

  template <class Value>
  std::vector<Value> read(std::string_view suffix, Range part) const {
    std::vector<Value> values(part.size());
    files_->read_bytes(name_ + std::string(suffix), part.begin * int64_t{sizeof(Value)},
                       std::as_writable_bytes(std::span(values)));
    return values;
  }

  void read_blocks(Range range, std::span<std::byte> blocks) const {
    const auto per = [](Range part, int64_t size) {
      return Range{part.begin / size, ceil_div(part.end, size)};
    };
    const std::vector<uint8_t> codes = read<uint8_t>("", per(range, 2));
    const bool is_nested = type_ == DType::nf4;
    const Range scale_range = per(range, is_nested ? nested_group_elements : weight_group_elements);
    const std::vector<float> scales = read<float>(is_nested ? ".nested_absmax" : ".absmax", scale_range);
    const std::vector<uint8_t> scale_codes =
        read<uint8_t>(".absmax", is_nested ? per(range, weight_group_elements) : Range{});

    for_each_chunk({0, range.size()}, traits_of(type_).block_elements, [&](Range part) {
      const auto finish = [&](auto block) {
        std::copy_n(codes.begin() + (part.begin / 2), per(part, 2).size(), block.codes.begin());
        std::memcpy(&blocks[stored_bytes(type_, part.begin)], &block, sizeof block);
      };
      const Range groups = per(part, weight_group_elements);
      if (!is_nested) return finish(Nf4F32ScaleBlock{.scale = scales[groups.begin]});
      Nf4Block block{
          .nested_scale = scales[((range.begin + part.begin) / nested_group_elements) - scale_range.begin],
          .offset = offset_};
      std::copy_n(scale_codes.begin() + groups.begin, groups.size(), block.scale_codes.begin());
      finish(block);
    });
  }

  std::shared_ptr<const WeightFiles> files_;
  std::string name_;
  StoredTensor unpacked_;
  int64_t elements_ = 0;
  DType type_ = DType::nf4_f32_scales;
  float offset_ = 0;
};

}  // namespace

std::optional<StoredQuantization> stored_quantization(const JsonFields& config) {
  constexpr std::string_view key = "quantization_config";
  if (!config.has(key)) return std::nullopt;
  const JsonFields fields = config.object(key);
  if (fields.text_or("quant_method", "bitsandbytes") != "bitsandbytes" ||
      !fields.flag_or("load_in_4bit", false) || fields.text_or("bnb_4bit_quant_type", "fp4") != "nf4") {
    config.refuse_unsupported(key, use_unquantized);
  }
  return StoredQuantization{
      fields.flag_or("bnb_4bit_use_double_quant", false) ? DType::nf4 : DType::nf4_f32_scales,
      fields.texts("llm_int8_skip_modules")};
}

bool skips_quantization(const std::string& module, std::span<const std::string> patterns) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return module.ends_with(pattern) || NamePattern(pattern, "llm_int8_skip_modules").match(module);
  });
}

void unpack_bitsandbytes(WeightFiles& weights) {
  std::shared_ptr<const WeightFiles> packed;
  for (const std::string& state_name : weights.names()) {
    const size_t marker = state_name.find(state_marker);
    if (marker == std::string::npos) continue;
    if (!packed) packed = std::make_shared<const WeightFiles>(weights);
    const std::string name = state_name.substr(0, marker);
    const PackedWeight weight(packed, name, state_name);
    weights.present_quantized(name, weight.unpacked(), weight.quantized());
    weights.erase(state_name);
    for (const char* part : {".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"}) {
      weights.erase(name + part);
    }
  }
}

}  // namespace zrun
