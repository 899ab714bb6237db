#include "core/safetensors.h"

#include <array>

#include "core/json.h"
#include "core/text.h"

namespace zrun {
namespace {

constexpr int64_t length_bytes = 8;
constexpr uint64_t max_header_bytes = 100'000'000;  // The format's own limit.
constexpr double max_file_bytes = 0x1p53;

constexpr std::array<std::pair<DType, std::string_view>, 4> stored_names{
    {{DType::f32, "F32"}, {DType::bf16, "BF16"}, {DType::f16, "F16"}, {DType::i32, "I32"}}};

std::vector<int64_t> sizes_in(const JsonFields& fields, std::string_view key) {
  std::vector<int64_t> sizes;
  for (const Json& size : fields.array(key)) {
    if (!size.is_number_unsigned() || size.get<double>() > max_file_bytes) {
      fields.reject(key, "a list of sizes");
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

StoredTensor parse_entry(const JsonFields& fields, int64_t data_start) {
  StoredTensor tensor{.stored_type = fields.text("dtype"), .shape = sizes_in(fields, "shape")};
  const std::vector<int64_t> offsets = sizes_in(fields, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) fields.reject("data_offsets", "a start and an end");
  double most_elements = 1;  // An axis of 0 must not hide others whose product wraps around.
  for (const int64_t size : tensor.shape) most_elements *= static_cast<double>(std::max<int64_t>(size, 1));
  if (most_elements > max_file_bytes) fields.reject("shape", "small enough for a file");
  tensor.bytes = Range{offsets[0], offsets[1]}.shifted(data_start);

  for (const auto& [type, name] : stored_names) {
    if (name != tensor.stored_type) continue;
    tensor.type = type;
    auto bytes = static_cast<double>(element_bytes(type));  // A double cannot wrap around.
    for (const int64_t size : tensor.shape) bytes *= static_cast<double>(size);
    if (bytes != static_cast<double>(tensor.bytes.size())) {
      fields.reject("data_offsets", "as far apart as the shape needs");
    }
  }
  return tensor;
}

void require_bytes(const File& file, const Path& path, int64_t needed_bytes) {
  if (needed_bytes <= file.size()) return;
  throw InputError("{} is truncated: it has {} bytes of {}; copy or download it again", path.string(),
                   format_count(file.size()), format_count(needed_bytes));
}

std::string read_header_text(const File& file, const Path& path) {
  uint64_t length = 0;
  if (file.size() < length_bytes) {
    throw InputError("{} is truncated before its header; copy or download it again", path.string());
  }
  file.read_at(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > max_header_bytes) {
    throw InputError("{} is not a safetensors file; copy or download it again", path.string());
  }
  require_bytes(file, path, length_bytes + static_cast<int64_t>(length));
  return file.read_string(length_bytes, static_cast<int64_t>(length));
}

// With overlapping tensors, one would silently get another's values.
void require_back_to_back(const std::map<std::string, StoredTensor>& tensors, Range data, const Path& path) {
  const auto refuse = [&](std::string_view problem) {
    throw InputError("{} is damaged: {}; copy or download it again", path.string(), problem);
  };
  std::multimap<std::pair<int64_t, int64_t>, std::string_view> in_order;
  for (const auto& [name, tensor] : tensors) {
    in_order.emplace(std::pair(tensor.bytes.begin, tensor.bytes.end), name);
  }
  int64_t end = data.begin;
  std::string_view previous;
  for (const auto& [bytes, name] : in_order) {
    if (bytes.first < end) {
      refuse(fmt::format("the tensors {} and {} overlap", in_quotes(previous), in_quotes(name)));
    }
    if (bytes.first > end) refuse(fmt::format("the bytes before {} belong to no tensor", in_quotes(name)));
    end = bytes.second;
    previous = name;
  }
  if (end < data.end) refuse("the bytes at its end belong to no tensor");
}

}  // namespace

std::map<std::string, StoredTensor> read_safetensors_header(const File& file, const Path& path) {
  const std::string text = read_header_text(file, path);
  const Json header = parse_json(text, path.string() + ": header");
  if (!header.is_object()) throw InputError("{} is not a safetensors file", path.string());

  std::map<std::string, StoredTensor> tensors;
  int64_t needed_bytes = 0;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const JsonFields fields(entry, fmt::format("{}: tensor {}", path.string(), in_quotes(name)));
    tensors[name] = parse_entry(fields, length_bytes + std::ssize(text));
    needed_bytes = std::max(needed_bytes, tensors[name].bytes.end);
  }
  require_bytes(file, path, needed_bytes);
  require_back_to_back(tensors, {length_bytes + std::ssize(text), file.size()}, path);
  return tensors;
}

std::string make_safetensors_header(std::span<const NamedTensor> tensors,
                                    const std::map<std::string, std::string>& metadata) {
  Json header = {{"__metadata__", metadata}};
  int64_t begin = 0;
  for (const auto& [name, tensor] : tensors) {
    const int64_t end = begin + tensor.bytes.size();
    header[name] = {{"dtype", tensor.stored_type}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
    begin = end;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), length_bytes), ' ');  // Readers that map the file want aligned data.
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

SafetensorsLayout lay_out_safetensors(std::span<const TensorInfo> tensors, DType type,
                                      const std::map<std::string, std::string>& metadata) {
  const bool in_blocks = type == DType::int8;
  const std::string_view stored_type =
      in_blocks
          ? "U8"
          : std::ranges::find(stored_names, type, [](const auto& entry) { return entry.first; })->second;
  SafetensorsLayout layout;
  std::vector<NamedTensor> stored;
  int64_t data_bytes = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t end = data_bytes + stored_bytes(type, tensor.elements());
    const Shape shape =
        in_blocks ? Shape{(end - data_bytes) / int8_block_bytes, int8_block_bytes} : tensor.shape;
    stored.emplace_back(tensor.name, StoredTensor{std::string(stored_type), type, shape, {data_bytes, end}});
    layout.offsets.push_back(data_bytes);
    data_bytes = end;
  }
  layout.header = make_safetensors_header(stored, metadata);
  for (int64_t& offset : layout.offsets) offset += std::ssize(layout.header);
  layout.file_bytes = std::ssize(layout.header) + data_bytes;
  return layout;
}

}  // namespace zrun
