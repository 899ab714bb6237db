#include <arrow/buffer.h>
#include <arrow/csv/parser.h>
#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/util/compression.h>

#include "data/files/parquet/reading.h"

namespace zrun {
namespace {

arrow::Compression::type arrow_codec(Codec codec) {
  switch (codec) {
    case Codec::gzip: return arrow::Compression::GZIP;
    case Codec::zstd: return arrow::Compression::ZSTD;
    case Codec::bzip2: return arrow::Compression::BZ2;
    case Codec::lz4: break;
  }
  return arrow::Compression::LZ4_FRAME;
}

// Arrow reads every member of the file, and fails if the last one is cut short.
class DecompressedBytes final : public ByteStream {
 public:
  DecompressedBytes(const Path& path, Codec codec)
      : path_(path),
        codec_(value_of(arrow::util::Codec::Create(arrow_codec(codec)))),
        file_(value_of(arrow::io::ReadableFile::Open(path))),
        size_(value_of(file_->GetSize())),
        stream_(value_of(arrow::io::CompressedInputStream::Make(codec_.get(), file_))) {}

  int64_t size() const override { return size_; }
  int64_t bytes_read() const override { return bytes_read_; }

  std::string read(int64_t bytes) override {
    return reading(path_, codec_->name(), [&] {
      std::string block(bytes, '\0');
      const arrow::Result<int64_t> filled = stream_->Read(bytes, block.data());
      if (filled.status().message().find("requires too much memory") != std::string::npos) {
        throw InputError(
            "{} was compressed with a window of more than 128 MiB; unpack it with 'zstd -d --long=31'",
            path_.string());
      }
      block.resize(value_of(filled));
      bytes_read_ = value_of(file_->Tell());
      return block;
    });
  }

 private:
  Path path_;
  std::unique_ptr<arrow::util::Codec> codec_;
  std::shared_ptr<arrow::io::ReadableFile> file_;
  int64_t size_;
  std::shared_ptr<arrow::io::CompressedInputStream> stream_;
  int64_t bytes_read_ = 0;
};

class LoadedArrowModule final : public ArrowModule {
 public:
  std::unique_ptr<RowStream> open_columnar(const Path& path, FileFormat format,
                                           const ColumnFilter& is_used) const override {
    return open_columnar_rows(path, format, is_used);
  }

  std::unique_ptr<ByteStream> decompress(const Path& path, Codec codec) const override {
    return reading(path, "a compressed file",
                   [&] { return std::make_unique<DecompressedBytes>(path, codec); });
  }

  // Arrow's table reader needs rows of one width that fit its blocks, and knows no line numbers.
  CsvRecord parse_csv_record(std::string_view text, char separator) const override {
    arrow::csv::ParseOptions options;
    options.delimiter = separator;
    options.newlines_in_values = true;
    options.ignore_empty_lines = false;
    arrow::csv::BlockParser parser(options, /*num_cols=*/-1, /*first_row=*/-1, /*max_num_rows=*/1);
    uint32_t bytes = 0;
    require_ok(parser.ParseFinal(text, &bytes));
    CsvRecord record{.bytes = bytes};
    if (parser.num_cols() > max_csv_columns) return record;
    require_ok(parser.VisitLastRow([&](const uint8_t* data, uint32_t size, bool is_quoted) {
      record.cells.push_back({std::string(reinterpret_cast<const char*>(data), size), is_quoted});
      return arrow::Status::OK();
    }));
    return record;
  }
};

}  // namespace
}  // namespace zrun

const zrun::ArrowModule* zrun_arrow_module() {
  static const zrun::LoadedArrowModule module;
  return &module;
}
