#include "data/files/parquet/module.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include <cmath>

#include "core/error.h"

namespace zrun {
namespace {

// Spells Arrow's values as JSON. What JSON has no form for, such as an image, becomes null.
class JsonWriter {
 public:
  explicit JsonWriter(int64_t max_bytes) : max_bytes_(max_bytes) {}
  std::string take() { return std::move(json_); }

  void write(const arrow::Array& array, int64_t index) {
    using Type = arrow::Type;
    if (std::ssize(json_) > max_bytes_) throw std::length_error("a row is too large");
    switch (array.IsNull(index) ? Type::NA : array.type_id()) {
      case Type::BOOL: json_ += as<arrow::BooleanArray>(array).Value(index) ? "true" : "false"; return;
      case Type::INT32: return write_number(as<arrow::Int32Array>(array).Value(index));
      case Type::INT64: return write_number(as<arrow::Int64Array>(array).Value(index));
      case Type::INT8: return write_number(as<arrow::Int8Array>(array).Value(index));
      case Type::INT16:
      case Type::UINT8:
      case Type::UINT16:
      case Type::UINT32:
      case Type::UINT64: json_ += array.GetScalar(index).ValueOrDie()->ToString(); return;
      case Type::FLOAT: return write_real(as<arrow::FloatArray>(array).Value(index));
      case Type::DOUBLE: return write_real(as<arrow::DoubleArray>(array).Value(index));
      case Type::STRING: return write_text(as<arrow::StringArray>(array).GetView(index));
      case Type::LARGE_STRING: return write_text(as<arrow::LargeStringArray>(array).GetView(index));
      case Type::STRING_VIEW: return write_text(as<arrow::StringViewArray>(array).GetView(index));
      case Type::LIST: return write_list(*as<arrow::ListArray>(array).value_slice(index));
      case Type::LARGE_LIST: return write_list(*as<arrow::LargeListArray>(array).value_slice(index));
      case Type::FIXED_SIZE_LIST: return write_list(*as<arrow::FixedSizeListArray>(array).value_slice(index));
      case Type::STRUCT:
        return write_object(array.type()->fields(), as<arrow::StructArray>(array).fields(), index);
      case Type::MAP: return write_map(*as<arrow::MapArray>(array).value_slice(index));
      case Type::DICTIONARY: {
        const auto& coded = as<arrow::DictionaryArray>(array);
        return write(*coded.dictionary(), coded.GetValueIndex(index));
      }
      case Type::EXTENSION: return write_extension(as<arrow::ExtensionArray>(array), index);
      default: json_ += "null";
    }
  }

  void write_object(const arrow::FieldVector& fields, const arrow::ArrayVector& columns, int64_t index) {
    write_sequence("{}", std::ssize(fields), [&](int64_t field) {
      write_text(fields[field]->name());
      json_ += ':';
      write(*columns[field], index);
    });
  }

 private:
  template <class Array>
  static const Array& as(const arrow::Array& array) {
    return static_cast<const Array&>(array);  // NOLINT(cppcoreguidelines-pro-type-static-cast-downcast)
  }

  void write_number(int64_t value) { json_ += fmt::format_int(value).c_str(); }

  // A whole number keeps its point, because a template prints it.
  void write_real(double value) {
    const std::string digits = std::isfinite(value) ? fmt::format("{}", value) : "null";
    json_ += digits + (digits.find_first_of(".en") == std::string::npos ? ".0" : "");
  }

  void write_text(std::string_view text) {
    json_ += '"';
    for (const char letter : text) {
      if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ') {
        json_ += fmt::format("\\u{:04x}", static_cast<int>(letter));
      } else {
        json_ += letter;
      }
    }
    json_ += '"';
  }

  void write_sequence(std::string_view brackets, int64_t count,
                      const std::function<void(int64_t)>& write_entry) {
    json_ += brackets[0];
    for (int64_t index = 0; index < count; ++index) {
      if (index > 0) json_ += ',';
      write_entry(index);
    }
    json_ += brackets[1];
  }

  void write_list(const arrow::Array& entries) {
    write_sequence("[]", entries.length(), [&](int64_t index) { write(entries, index); });
  }

  void write_map(const arrow::Array& entries) {
    const auto& pairs = as<arrow::StructArray>(entries);
    write_sequence("{}", entries.length(), [&](int64_t index) {
      write_text(pairs.field(0)->GetScalar(index).ValueOrDie()->ToString());
      json_ += ':';
      write(*pairs.field(1), index);
    });
  }

  // The `datasets` library keeps values that vary in shape as text of the type arrow.json.
  void write_extension(const arrow::ExtensionArray& array, int64_t index) {
    if (array.extension_type()->extension_name() != "arrow.json") return write(*array.storage(), index);
    json_ += array.storage()->GetScalar(index).ValueOrDie()->ToString();
  }

  int64_t max_bytes_;
  std::string json_;
};

class ParquetRows final : public RowStream {
 public:
  ParquetRows(std::string path, int64_t max_row_bytes)
      : path_(std::move(path)), max_row_bytes_(max_row_bytes) {
    naming_faults([&] {
      constexpr int64_t rows_at_once = 128;
      // Without these, a whole group of rows is read at once, and that may be the whole file.
      parquet::ReaderProperties reading;
      reading.enable_buffered_stream();
      reading.set_page_checksum_verification(true);
      parquet::ArrowReaderProperties decoding;
      decoding.set_pre_buffer(false);
      decoding.set_batch_size(rows_at_once);
      decoding.set_arrow_extensions_enabled(true);
      parquet::arrow::FileReaderBuilder builder;
      require(builder.OpenFile(path_, false, reading));
      require(builder.properties(decoding)->Build(&file_));
      rows_ = file_->parquet_reader()->metadata()->num_rows();
      auto batches = file_->GetRecordBatchReader();
      require(batches.status());
      batches_ = std::move(batches).ValueUnsafe();
    });
  }

  double share_read() const override {
    return static_cast<double>(rows_read_) / static_cast<double>(std::max<int64_t>(rows_, 1));
  }
  int64_t count_rows() override { return rows_; }

  std::optional<RawRow> next() override {
    std::optional<RawRow> row;
    naming_faults([&] {
      while (!batch_ || next_in_batch_ == batch_->num_rows()) {
        require(batches_->ReadNext(&batch_));
        if (!batch_) return;
        require(batch_->ValidateFull());
        next_in_batch_ = 0;
      }
      JsonWriter writer(max_row_bytes_);
      writer.write_object(batch_->schema()->fields(), batch_->columns(), next_in_batch_++);
      row = {writer.take(), fmt::format("{} (row {})", path_, ++rows_read_)};
    });
    return row;
  }

 private:
  static void require(const arrow::Status& status) {
    if (!status.ok()) throw std::runtime_error(status.message());
  }

  void naming_faults(const std::function<void()>& read) const {
    try {
      read();
    } catch (const std::exception& error) {
      throw InputError("cannot read {} as Parquet after {} rows: {}; check that the file is whole", path_,
                       rows_read_, error.what());
    }
  }

  std::string path_;
  int64_t max_row_bytes_;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t next_in_batch_ = 0;
  int64_t rows_ = 0;
  int64_t rows_read_ = 0;
};

}  // namespace
}  // namespace zrun

zrun::RowStream* zrun_open_parquet(const char* path, int64_t max_row_bytes) {
  return std::make_unique<zrun::ParquetRows>(path, max_row_bytes).release();
}
