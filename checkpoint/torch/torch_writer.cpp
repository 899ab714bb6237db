#include "checkpoint/torch/torch_writer.h"

#include "checkpoint/torch/torch_format.h"

namespace zrun {

TorchWriter::TorchWriter(std::unique_ptr<File> empty_file, std::string archive_name)
    : file_(std::move(empty_file)), zip_(*file_), archive_name_(std::move(archive_name)) {
  begin_entry("version");
  zip_.append(bytes_of("3\n"));
  begin_entry("byteorder");
  zip_.append(bytes_of("little"));
}

void TorchWriter::begin_entry(std::string_view name) {
  expect(missing_elements_ == 0, "all elements of the tensor before");
  zip_.begin(fmt::format("{}/{}", archive_name_, name));
}

Pickled TorchWriter::begin_tensor(DType type, const Shape& shape) {
  using namespace pickled;
  expect(type == DType::f32 || type == DType::bf16, "a tensor of fp32 or bf16");
  const std::string key = std::to_string(storages_++);
  begin_entry("data/" + key);
  type_ = type;
  missing_elements_ = TensorInfo{.shape = shape}.elements();

  Shape strides(shape.size(), 1);
  for (int64_t axis = std::ssize(shape) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  const std::string_view storage_class =
      std::ranges::find(storage_classes, std::optional(type), &StorageClass::float_type)->name;
  const Pickled storage = persistent(tuple(
      {text("storage"), global("torch", storage_class), text(key), text("cpu"), integer(missing_elements_)}));
  const Pickled requires_grad = boolean(false);
  const Pickled hooks = call(global("collections", "OrderedDict"), {});
  return call(global("torch._utils", "_rebuild_tensor_v2"),
              {storage, integer(0), integer_tuple(shape), integer_tuple(strides), requires_grad, hooks});
}

void TorchWriter::append(std::span<const float> values) {
  expect(std::ssize(values) <= missing_elements_, "no more elements than the tensor has");
  missing_elements_ -= std::ssize(values);
  if (type_ == DType::f32) return zip_.append(std::as_bytes(values));
  std::vector<std::byte> bytes(values.size() * element_bytes(type_));
  encode_floats(type_, values, bytes);
  zip_.append(bytes);
}

void TorchWriter::finish(const Pickled& root) {
  begin_entry("data.pkl");
  zip_.append(bytes_of(pickled::dump(root)));
  zip_.finish();
  file_->sync();
}

}  // namespace zrun
