#include "data/files/contents.h"

#include <array>

#include "core/error.h"
#include "core/file_operations.h"
#include "core/text.h"
#include "data/columns.h"
#include "data/files/arrow_module.h"
#include "data/files/file_name.h"

namespace zrun {
namespace {

using std::string_view_literals::operator""sv;

constexpr int64_t head_bytes = 4 * kibi;

struct Compression {
  Codec codec;
  std::string_view name;
  std::string_view extension;
};

std::optional<Compression> compression_of(std::string_view head) {
  if (head.starts_with("\x1f\x8b")) return Compression{Codec::gzip, "gzip", ".gz"};
  // pzstd starts with a skippable frame.
  if (head.starts_with("\x28\xb5\x2f\xfd") || head.starts_with("\x50\x2a\x4d\x18")) {
    return Compression{Codec::zstd, "zstd", ".zst"};
  }
  if (head.starts_with("\x04\x22\x4d\x18")) return Compression{Codec::lz4, "LZ4", ".lz4"};
  if (head.starts_with("BZh") && head.size() >= 10 &&
      (head.substr(4, 6) == "1AY&SY" || head.substr(4, 6) == "\x17rE8P\x90")) {
    return Compression{Codec::bzip2, "bzip2", ".bz2"};
  }
  return std::nullopt;
}

std::unique_ptr<ByteStream> open_decompressed(const Path& file) {
  const std::optional<Compression> compression = compression_of(open_byte_stream(file)->read(head_bytes));
  if (!compression) return open_byte_stream(file);
  return arrow_module(file, "compressed files").decompress(file, compression->codec);
}

// A kind of file that no `ds_type` makes a dataset of.
struct UnusableKind {
  std::string_view signature;
  std::string_view description;
  std::string_view advice;
  size_t offset = 0;
};

constexpr std::string_view unpack_advice = "unpack it, and give the files that it holds";
constexpr std::string_view convert_advice = "convert it to JSON Lines or to Parquet";
constexpr std::string_view extract_advice = "save its text as a .txt file in UTF-8";
constexpr std::string_view download_advice = "download the file again, from the address of its raw contents";

// The first that matches counts.
constexpr auto unusable_kinds = std::to_array<UnusableKind>({
    {"# xet version ", "a Xet pointer, not the data", "download the file itself, as with 'hf download'"},
    {"PK\x03\x04", "a zip archive", unpack_advice},
    {"7z\xbc\xaf\x27\x1c", "a 7z archive", unpack_advice},
    {"Rar!\x1a\x07", "a RAR archive", unpack_advice},
    {"ustar\0"sv, "a tar archive", unpack_advice, 257},
    {"ustar  \0"sv, "a tar archive", unpack_advice, 257},
    {"\xfd\x37zXZ", "compressed with xz", "unpack it, or compress it with gzip or zstd"},
    {"\xd0\xcf\x11\xe0", "an Excel or Word file", "save it as CSV or as plain text, in UTF-8"},
    {"%PDF-", "a PDF document", extract_advice},
    {"{\\rtf", "an RTF document", extract_advice},
    {"SQLite format 3\0"sv, "an SQLite database", convert_advice},
    {"\x93NUMPY", "a NumPy array", convert_advice},
    {"\x89HDF", "an HDF5 file", convert_advice},
    {"Obj\x01", "an Avro file", convert_advice},
    {"\x80\x04\x95", "a Python pickle", convert_advice},
    {"\x80\x05\x95", "a Python pickle", convert_advice},
    {"\x89PNG", "a PNG image", "leave it out of the dataset"},
    {"\xff\xd8\xff", "a JPEG image", "leave it out of the dataset"},
});

// The Hub, GitHub and S3 send these in place of a file, and curl saves them under its name.
bool is_error_reply(std::string_view head) {
  const std::string_view text = trim(head);
  if (text.starts_with("<?xml") && text.find("<Error><Code>") != std::string_view::npos) return true;
  if (text.starts_with("Access to dataset ") && text.find(" is restricted") != std::string_view::npos) {
    return text.find('\n') == std::string_view::npos;
  }
  if (text.starts_with("Found. Redirecting to ") || text.starts_with("Temporary Redirect. Redirecting to ")) {
    return true;
  }
  return text == "Entry not found" || text == "Repository not found" || text == "404: Not Found" ||
         text == "Invalid username or password.";
}

// An unlocked file holds the first form, and a link that was checked out as a file the second.
bool is_annex_pointer(std::string_view head) {
  while (head.starts_with("../")) head.remove_prefix(3);
  return head.starts_with("/annex/objects/") || head.starts_with(".git/annex/objects/");
}

std::optional<UnusableKind> unusable_kind_of(std::string_view head) {
  const auto holds = [&](std::string_view part) { return head.find(part) != std::string_view::npos; };
  if (head.starts_with("PK\x03\x04")) {
    if (holds("xl/work") || holds("xl/_rels") || holds("opendocument.spreadsheet")) {
      return UnusableKind{.description = "a spreadsheet", .advice = "save the sheet as CSV in UTF-8"};
    }
    if (holds("[Content_Types].xml") || holds("docProps/")) {
      return UnusableKind{.description = "an Excel or Word file",
                          .advice = "save it as CSV or as plain text, in UTF-8"};
    }
  }
  for (const UnusableKind& kind : unusable_kinds) {
    if (head.substr(std::min(kind.offset, head.size())).starts_with(kind.signature)) return kind;
  }
  if (is_annex_pointer(head)) {
    return UnusableKind{.description = "a git-annex pointer, not the data",
                        .advice = "run 'git annex get' in its repository"};
  }
  if (!is_error_reply(head)) return std::nullopt;
  return UnusableKind{.description = "a server's error message, not the data", .advice = download_advice};
}

bool is_html(std::string_view head) {
  const std::string text = to_lower_ascii(trim(head));
  const bool has_preamble = text.starts_with("<?xml") || text.starts_with("<!--");
  return text.starts_with("<!doctype html") || text.starts_with("<html") ||
         (has_preamble && text.find("<html") != std::string::npos);
}

// Whether the text starts with an object's first key, alone or in an array.
bool starts_as_json(std::string_view text) {
  const auto skip = [&](char letter) {
    text = trim(text);
    if (!text.starts_with(letter)) return false;
    text.remove_prefix(1);
    return true;
  };
  skip('[');
  if (!skip('{') || !skip('"')) return false;
  text.remove_prefix(std::min(text.find('"'), text.size()));
  return skip('"') && skip(':');
}

// Whether the first line has several cells, of which one names a column that the dataset uses.
bool starts_as_table(std::string_view text, const DatasetSource& source) {
  constexpr std::string_view separators = ",;\t|";
  std::string line(text.substr(0, text.find_first_of("\r\n")));
  std::erase(line, '"');
  if (line.find_first_of(separators) == std::string::npos) return false;
  for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
    end = line.find_first_of(separators, start);
    const std::string_view cell = std::string_view(line).substr(start, end - start);
    if (uses_column(source, cell) || uses_column(source, to_lower_ascii(cell))) return true;
  }
  return false;
}

std::optional<FileFormat> evident_format(std::string_view head, const DatasetSource& source) {
  // The byte after Parquet's signature starts a Thrift structure. A text may begin with "PAR1" too.
  if (head.starts_with("PAR1\x15")) return FileFormat::parquet;
  if (head.starts_with("ARROW1\0"sv) || head.starts_with("\xff\xff\xff\xff")) return FileFormat::arrow;
  if (starts_as_json(head)) return FileFormat::json;
  if (!trim(head).starts_with('{') && !trim(head).starts_with('[') && starts_as_table(head, source)) {
    return FileFormat::csv;
  }
  return std::nullopt;
}

struct FormatNames {
  std::string_view description;
  std::string_view ds_type;
};

FormatNames names_of_format(FileFormat format) {
  switch (format) {
    case FileFormat::json: return {"JSON", "json"};
    case FileFormat::parquet: return {"Parquet", "parquet"};
    case FileFormat::arrow: return {"Arrow data", "arrow"};
    case FileFormat::csv: return {"CSV", "csv"};
    case FileFormat::text: break;
  }
  return {"plain text", "text"};
}

bool is_columnar(FileFormat format) { return format == FileFormat::parquet || format == FileFormat::arrow; }

void require_format(const DatasetSource& source, const Path& file, FileFormat format, std::string_view head) {
  const bool is_text_by_choice = source.format == FileFormat::text;
  const std::string_view as_text = format == FileFormat::text && source.type == RowType::completion
                                       ? ", or set 'ds_type: text' to train on it as it is written"
                                       : "";
  const bool is_named_html =
      format == FileFormat::text && FileName(file).extension.find("htm") != std::string::npos;
  if (is_html(head) && !is_text_by_choice && !is_named_html) {
    throw InputError("{} is an HTML page, such as a failed download leaves; {}{}", file.string(),
                     download_advice, as_text);
  }
  const std::optional<FileFormat> found = evident_format(head, source);
  if (found && found != format && (!is_text_by_choice || is_columnar(*found))) {
    throw InputError("{} holds {}, not {}; give its dataset 'ds_type: {}'{}", file.string(),
                     names_of_format(*found).description, names_of_format(format).description,
                     names_of_format(*found).ds_type, is_columnar(*found) ? "" : as_text);
  }
}

void require_compression(const DatasetSource& source, const Path& file, FileFormat format,
                         const std::optional<Compression>& compression) {
  const std::string extension = FileName(file).compression;
  if (compression && is_columnar(format)) {
    throw InputError("{} is compressed with {}, and {} cannot be read that way; unpack it", file.string(),
                     compression->name, names_of_format(format).description);
  }
  if (compression && extension.empty() && !source.format) {
    throw InputError(
        "{} is compressed with {}, which its name does not say; add {} to the name, or give its dataset the "
        "'ds_type' of what it holds",
        file.string(), compression->name, compression->extension);
  }
  // A name such as rows.parquet.gzip tells of the compression inside the file.
  if (!compression && !extension.empty() && !is_columnar(format)) {
    throw InputError(
        "{} is not compressed, or is cut short; take {} off its name if it has been unpacked, or else "
        "download it again",
        file.string(), extension);
  }
}

}  // namespace

void require_contents(const DatasetSource& source, const Path& file, FileFormat format) {
  const std::optional<Compression> compression = compression_of(open_byte_stream(file)->read(head_bytes));
  const std::string bytes = open_decompressed(file)->read(head_bytes);
  const std::string_view head = std::string_view(bytes).substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);
  refuse_lfs_pointer(head, file);
  if (const std::optional<UnusableKind> kind = unusable_kind_of(head)) {
    throw InputError("{} is {}; {}", file.string(), kind->description, kind->advice);
  }
  if (compression_of(head)) throw InputError("{} is compressed twice; unpack it once", file.string());
  require_format(source, file, format, head);
  require_compression(source, file, format, compression);
}

void refuse_broken_link(const Path& file) {
  std::error_code error;
  const Path target = std::filesystem::read_symlink(file, error);
  if (error || local_files().exists(file)) return;
  if (target.string().find("annex/objects/") != std::string::npos) {
    throw InputError("{} is a git-annex link without its data; run 'git annex get' in its repository",
                     file.string());
  }
  throw InputError("{} is a link to {}, which is missing; restore that file, or remove the link",
                   file.string(), target.string());
}

TextFile open_text(const Path& file, LineEnds line_ends) {
  return {file, open_decompressed(file), line_ends};
}

}  // namespace zrun
