#include "data/files/parquet/reading.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <arrow/util/utf8.h>

#include <cmath>

namespace zrun {
namespace {

class JsonWriter {
 public:
  explicit JsonWriter(std::string_view origin) : origin_(origin) {}

  std::string write_row(std::span<const ArrowColumn> columns, int64_t row) {
    json_ = "{";
    for (const ArrowColumn& column : columns) {
      column_ = column.name;
      write_key(column.name);
      column.values ? write(*column.values, row) : append("null");
    }
    return std::move(json_ += '}');
  }

 private:
  using Type = arrow::Type;

  template <class Array>
  static const Array& as(const arrow::Array& array) {
    return static_cast<const Array&>(array);  // NOLINT(cppcoreguidelines-pro-type-static-cast-downcast)
  }

  static std::optional<std::string_view> bytes_at(const arrow::Array& array, int64_t index) {
    switch (array.type_id()) {
      case Type::STRING:
      case Type::BINARY: return as<arrow::BinaryArray>(array).GetView(index);
      case Type::LARGE_STRING:
      case Type::LARGE_BINARY: return as<arrow::LargeBinaryArray>(array).GetView(index);
      case Type::STRING_VIEW:
      case Type::BINARY_VIEW: return as<arrow::BinaryViewArray>(array).GetView(index);
      case Type::FIXED_SIZE_BINARY: return as<arrow::FixedSizeBinaryArray>(array).GetView(index);
      default: return std::nullopt;
    }
  }

  static std::string printed(const arrow::Array& array, int64_t index) {
    return value_of(array.GetScalar(index))->ToString();
  }

  void write(const arrow::Array& array, int64_t index) {
    switch (array.IsNull(index) ? Type::NA : array.type_id()) {
      case Type::NA: return append("null");
      case Type::BOOL: return append(as<arrow::BooleanArray>(array).Value(index) ? "true" : "false");
      case Type::INT8: return write_integer<arrow::Int8Array>(array, index);
      case Type::INT16: return write_integer<arrow::Int16Array>(array, index);
      case Type::INT32: return write_integer<arrow::Int32Array>(array, index);
      case Type::INT64: return write_integer<arrow::Int64Array>(array, index);
      case Type::UINT8: return write_integer<arrow::UInt8Array>(array, index);
      case Type::UINT16: return write_integer<arrow::UInt16Array>(array, index);
      case Type::UINT32: return write_integer<arrow::UInt32Array>(array, index);
      case Type::UINT64: return write_integer<arrow::UInt64Array>(array, index);
      case Type::HALF_FLOAT:
        return write_real(
            arrow::util::Float16::FromBits(as<arrow::HalfFloatArray>(array).Value(index)).ToDouble());
      case Type::FLOAT: return write_real(as<arrow::FloatArray>(array).Value(index));
      case Type::DOUBLE: return write_real(as<arrow::DoubleArray>(array).Value(index));
      case Type::LIST: return write_list<arrow::ListArray>(array, index);
      case Type::LARGE_LIST: return write_list<arrow::LargeListArray>(array, index);
      case Type::LIST_VIEW: return write_list<arrow::ListViewArray>(array, index);
      case Type::LARGE_LIST_VIEW: return write_list<arrow::LargeListViewArray>(array, index);
      case Type::FIXED_SIZE_LIST: return write_list<arrow::FixedSizeListArray>(array, index);
      case Type::STRUCT: return write_struct(as<arrow::StructArray>(array), index);
      case Type::MAP: return write_map(as<arrow::MapArray>(array), index);
      case Type::DICTIONARY: {
        const auto& coded = as<arrow::DictionaryArray>(array);
        return write(*coded.dictionary(), coded.GetValueIndex(index));
      }
      case Type::EXTENSION: return write_extension(as<arrow::ExtensionArray>(array), index);
      default: break;
    }
    if (const std::optional<std::string_view> bytes = bytes_at(array, index)) return write_text(*bytes);
    throw InputError("{}: '{}' holds a value of the type {}, which cannot be trained; cast it to a string",
                     origin_, column_, array.type()->ToString());
  }

  void append(std::string_view json) {
    if (std::ssize(json_) + std::ssize(json) > max_text_bytes) {
      throw InputError("{}: the row is over the limit of {} MiB; split it", origin_, max_text_bytes / mebi);
    }
    json_ += json;
  }

  void separate() {
    if (json_.back() != '{' && json_.back() != '[') json_ += ',';
  }

  void write_key(std::string_view key) {
    separate();
    write_text(key);
    json_ += ':';
  }

  template <class Array>
  void write_integer(const arrow::Array& array, int64_t index) {
    const fmt::format_int digits(+as<Array>(array).Value(index));
    append({digits.data(), digits.size()});
  }

  // A whole number keeps its point, because a template prints it.
  void write_real(double value) {
    if (std::isnan(value)) return append("NaN");
    if (std::isinf(value)) return append(value < 0 ? "-Infinity" : "Infinity");
    const std::string digits = fmt::format("{}", value);
    append(digits + (digits.find_first_of(".e") == std::string::npos ? ".0" : ""));
  }

  void write_text(std::string_view text) {
    if (!arrow::util::ValidateUTF8(text)) {
      throw InputError("{}: '{}' holds bytes that are not UTF-8 text; decode them, and save them as strings",
                       origin_, column_);
    }
    const auto needs_escape = [](char letter) {
      return letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ';
    };
    json_ += '"';
    while (!text.empty()) {
      const size_t plain = std::ranges::find_if(text, needs_escape) - text.begin();
      append(text.substr(0, plain));
      if (plain == text.size()) break;
      append(text[plain] == '\n' ? "\\n" : fmt::format("\\u{:04x}", static_cast<int>(text[plain])));
      text.remove_prefix(plain + 1);
    }
    json_ += '"';
  }

  template <class Array>
  void write_list(const arrow::Array& array, int64_t index) {
    const auto& lists = as<Array>(array);
    const int64_t first = lists.value_offset(index);
    const arrow::Array& entries = *lists.values();
    append("[");
    for (int64_t entry = first; entry < first + lists.value_length(index); ++entry) {
      separate();
      write(entries, entry);
    }
    json_ += ']';
  }

  void write_struct(const arrow::StructArray& array, int64_t index) {
    const arrow::ArrayVector& members = array.fields();
    append("{");
    ++open_structs_;
    for (int member = 0; member < array.num_fields(); ++member) {
      const arrow::Array& values = *members[member];
      if (values.IsNull(index)) continue;
      const std::string& name = array.type()->field(member)->name();
      write_key(name);
      // Logs of real chats record when each message was sent.
      const bool is_message_time =
          open_structs_ == 1 && arrow::is_temporal(values.type_id()) && name != "content" && name != "value";
      is_message_time ? write_text(printed(values, index)) : write(values, index);
    }
    --open_structs_;
    json_ += '}';
  }

  void write_map(const arrow::MapArray& maps, int64_t index) {
    const std::shared_ptr<arrow::Array> entries = maps.value_slice(index);
    const arrow::ArrayVector& pairs = as<arrow::StructArray>(*entries).fields();
    append("{");
    for (int64_t entry = 0; entry < entries->length(); ++entry) {
      const std::optional<std::string_view> key = bytes_at(*pairs[0], entry);
      key ? write_key(*key) : write_key(printed(*pairs[0], entry));
      write(*pairs[1], entry);
    }
    json_ += '}';
  }

  // The `datasets` library keeps values that vary in shape as text of the type arrow.json.
  void write_extension(const arrow::ExtensionArray& array, int64_t index) {
    const std::optional<std::string_view> json = bytes_at(*array.storage(), index);
    if (json && array.extension_type()->extension_name() == "arrow.json") return append(*json);
    write(*array.storage(), index);
  }

  std::string_view origin_;
  std::string_view column_;
  int open_structs_ = 0;
  std::string json_;
};

}  // namespace

std::string row_as_json(std::span<const ArrowColumn> columns, int64_t row, std::string_view origin) {
  arrow::util::InitializeUTF8();
  return JsonWriter(origin).write_row(columns, row);
}

}  // namespace zrun
