#include "checkpoint/torch/torch_reader.h"

#include "checkpoint/torch/damage.h"
#include "checkpoint/torch/torch_format.h"
#include "checkpoint/torch/zip.h"

namespace zrun {
namespace {

using Kind = PickleValue::Kind;

constexpr int64_t max_dimensions = 16;
// Far beyond any model, and small enough that sums and products of such counts cannot overflow.
constexpr int64_t max_count = int64_t{1} << 40;
constexpr int64_t max_small_entry_bytes = 4 * kibi;

// The arguments of _rebuild_tensor_v2, from under the wrappers of a Parameter or a tensor with attributes.
const PickleValue& rebuild_arguments(const PickleValue& value) {
  const PickleValue* tensor = &value;
  for (const std::string_view wrapper : {"_rebuild_parameter", "_rebuild_parameter_with_state"}) {
    const PickleValue& arguments = value.arguments_of("torch._utils", wrapper);
    if (!arguments.is_none()) tensor = &arguments.at(0);
  }
  const PickleValue& typed = tensor->arguments_of("torch._tensor", "_rebuild_from_type_v2");
  if (typed.at(0).is_global("torch._utils", "_rebuild_tensor_v2")) return typed.at(2);
  return tensor->arguments_of("torch._utils", "_rebuild_tensor_v2");
}

bool is_contiguous(const Shape& shape, const Shape& strides) {
  int64_t stride = 1;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    if (shape[axis] > 1 && strides[axis] != stride) return false;
    stride *= shape[axis];
  }
  return true;
}

}  // namespace

TorchReader::TorchReader(const File& file, Path path, Crcs crcs)
    : file_(file),
      path_(std::move(path)),
      is_legacy_(crcs == Crcs::optional && has_legacy_format(file)),
      pickle_(is_legacy_ ? read_legacy_pickle(file, path_) : read_pickle(crcs), path_) {
  if (!is_legacy_) return;
  for (const ZipEntry& storage : find_legacy_storages(file, path_, pickle_)) entries_[storage.name] = storage;
}

std::string TorchReader::read_pickle(Crcs crcs) {
  std::vector<ZipEntry> entries = read_zip_directory(file_, path_);
  if (entries.empty()) reject(path_, "is an empty zip archive");
  has_crcs_ = std::ranges::any_of(entries, [](const ZipEntry& entry) { return entry.crc != 0; });
  if (!has_crcs_ && crcs == Crcs::required) {
    throw InputError("{} was saved without CRCs, so damage would go unnoticed; save it again with them on",
                     printable_line(path_.string()));
  }
  archive_name_ = entries[0].name.substr(0, entries[0].name.find('/'));
  const std::string prefix = archive_name_ + '/';
  for (ZipEntry& entry : entries) {
    if (!entry.name.starts_with(prefix)) reject(path_, "is a zip archive that torch.save did not write");
    std::string name = entry.name.substr(prefix.size());
    if (!entries_.emplace(std::move(name), std::move(entry)).second) reject(path_, "has an entry twice");
  }
  if (entries_.contains("byteorder") &&
      read_zip_entry(file_, path_, entry("byteorder"), max_small_entry_bytes, has_crcs_) != "little") {
    throw InputError("{} is big-endian; load and save it with PyTorch on a little-endian machine",
                     printable_line(path_.string()));
  }
  return read_zip_entry(file_, path_, entry("data.pkl"), max_pickle_bytes, has_crcs_);
}

const ZipEntry& TorchReader::entry(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) reject(path_, fmt::format("lacks the entry {}", in_quotes(name)));
  return found->second;
}

std::optional<TorchView> TorchReader::view(const PickleValue& value) const {
  // (storage, offset, shape, strides, requires_grad, hooks, flags such as a pending negation)
  const PickleValue& arguments = rebuild_arguments(value);
  if (arguments.at(0).kind != Kind::persistent || !arguments.at(6).items.empty()) return std::nullopt;
  const PickleValue& id = *arguments.at(0).arguments;  // ("storage", class, key, device, elements)
  const StorageClass* type = find_storage_class(id.at(1));
  if (type == nullptr) return std::nullopt;

  const ZipEntry& storage = entry(fmt::format("data/{}", id.at(2).text.substr(0, kibi)));
  StridedLayout layout{storage.bytes.begin, type->element_bytes,
                       shape(arguments.at(2), "the shape of a tensor")};
  const int64_t elements = TensorInfo{.shape = layout.shape}.elements();
  if (elements == 0) return TorchView{type, layout, 0, true, &storage};

  const int64_t first_element = count(arguments.at(1), "the offset of a tensor");
  auto last_element = static_cast<double>(first_element);  // A double cannot wrap around.
  for (int64_t axis = 0; axis < std::ssize(layout.shape); ++axis) {
    layout.strides.push_back(count(arguments.at(3).at(axis), "a stride of a tensor"));
    last_element += static_cast<double>(layout.shape[axis] - 1) * static_cast<double>(layout.strides.back());
  }
  // An expanded tensor repeats elements, and must not make endless work out of a small file.
  if ((last_element + 1) * static_cast<double>(type->element_bytes) >
          static_cast<double>(storage.bytes.size()) ||
      elements * type->element_bytes > file_.size()) {
    reject(path_, "has a tensor that is larger than its storage");
  }
  layout.offset += first_element * type->element_bytes;
  return TorchView{type, layout, elements, is_contiguous(layout.shape, layout.strides), &storage};
}

std::optional<TorchTensor> TorchReader::tensor(const PickleValue& value) const {
  const std::optional<TorchView> found = view(value);
  if (!found) return std::nullopt;
  const std::optional<DType> type = found->type->float_type;
  if (!type) return std::nullopt;
  if (!found->is_contiguous) {
    throw InputError(
        "{} has a parameter that is not stored row by row; save the model in Hugging Face's format, and "
        "start from it as base_model",
        printable_line(path_.string()));
  }
  return TorchTensor{{found->layout.offset, *type}, found->layout.shape, found->elements, found->storage};
}

std::optional<double> TorchReader::number(const PickleValue& value) const {
  const std::optional<TorchTensor> scalar = tensor(value);
  if (!scalar || scalar->elements != 1) return value.number();
  const std::string bytes = read_zip_entry(file_, path_, *scalar->storage, max_small_entry_bytes);
  const auto [offset, type] = scalar->values;
  float result = 0;
  decode_floats(type, bytes_of(bytes).subspan(offset - scalar->storage->bytes.begin, element_bytes(type)),
                {&result, 1});
  return result;
}

Shape TorchReader::shape(const PickleValue& value, std::string_view what) const {
  const PickleValue& sizes = value.kind == Kind::call ? value.arguments_of("torch", "Size").at(0) : value;
  if (sizes.kind != Kind::sequence || sizes.size() > max_dimensions) reject_value(what);
  Shape result;
  int64_t product = 1;
  for (const PickleValue* size : sizes.items) {
    result.push_back(count(*size, what));
    if (result.back() > max_count / product) reject_value(what);
    product *= std::max<int64_t>(result.back(), 1);
  }
  return result;
}

int64_t TorchReader::count(const PickleValue& value, std::string_view what) const {
  if (value.kind != Kind::integer || value.integer < 0 || value.integer > max_count) reject_value(what);
  return value.integer;
}

void TorchReader::reject_value(std::string_view what) const {
  reject(path_, fmt::format("is not laid out as expected: {} is missing or wrong", what));
}

}  // namespace zrun
