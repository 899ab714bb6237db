#include <random>

#include "core/file_operations.h"
#include "core/hash.h"
#include "core/json.h"
#include "core/progress_display.h"
#include "core/safetensors.h"
#include "core/text.h"
#include "core/text_file.h"
#include "test/support/checks.h"
#include "test/support/failing_files.h"
#include "test/support/scratch_folder.h"
#include "test/support/volatile_files.h"

namespace zrun::test {
namespace {

TEST_CASE("power loss leaves a published folder missing or complete", "[core]") {
  const ScratchFolder root;
  VolatileFiles files(root.path());
  files.make_folders(root.path() / "staged");
  for (const char* name : {"a", "b"}) write_file(files, root.path() / "staged" / name, name);
  publish_folder(files, root.path() / "staged", root.path() / "result");
  const VolatileFiles::Image complete{{"result/a", "a"}, {"result/b", "b"}};
  const std::vector<VolatileFiles::Image> history = files.history();
  for (const VolatileFiles::Image& image : history) {
    CHECK((image == complete || (!image.contains("result/a") && !image.contains("result/b"))));
  }
  for (const VolatileFiles::Image& image : std::span(history).last(3)) CHECK(image == complete);
}

TEST_CASE("a folder that fails to be published stays where it was staged", "[core]") {
  const ScratchFolder root;
  local_files().make_folders(root.path() / "staged");
  const int64_t operation = GENERATE(0, 1, 2);
  FailingFiles files({operation, operation + 1});
  CHECK_THROWS_AS(publish_folder(files, root.path() / "staged", root.path() / "result"), SystemError);
  CHECK(files.list(root.path()) == std::vector<std::string>{"staged"});
}

TEST_CASE("a lack of disk space is refused with the numbers and a way out", "[core]") {
  FailingFiles files;
  files.claimed_free_bytes = 100;
  CHECK_NOTHROW(require_space(files, "new/out", 100, "the export"));
  CHECK_THROWS_WITH(require_space(files, "new/out", 101, "the export", "use another disk"),
                    "the export needs 101 B, but the disk of new/out has 100 B free (1 B short); free "
                    "some space, or use another disk");
}

TEST_CASE("a JSON list setting may be one value or absent, but nothing else", "[core]") {
  const Json json = parse_json(R"({"one": 3, "two": [0, 9], "names": "q", "null": null, "object": {"a": 1},
                                   "negative": [-1], "huge": [18446744073709551615], "nested": [[1]]})",
                               "f");
  const JsonFields fields(json, "f");
  CHECK(fields.indices("one", 9) == std::vector<int64_t>{3});
  CHECK(fields.indices("two", 9) == std::vector<int64_t>{0, 9});
  CHECK(fields.texts("names") == std::vector<std::string>{"q"});
  CHECK(fields.texts("null").empty());
  CHECK(fields.indices("absent", 9).empty());
  for (const char* key : {"two", "names", "object", "negative", "huge", "nested"}) {
    CHECK_THAT(refusal_of([&] { fields.indices(key, 8); }), ContainsSubstring(in_quotes(key)));
  }
}

TEST_CASE("bf16 rounds to nearest, ties to even, and keeps NaN", "[core]") {
  CHECK(widen(round_to_bf16(1 + 0x1p-8F)) == 1);
  CHECK(widen(round_to_bf16(1 + 0x3p-8F)) == 1 + 0x1p-6F);
  CHECK(widen(round_to_bf16(1 + 0x1.1p-8F)) == 1 + 0x1p-7F);
  CHECK(std::isnan(widen(round_to_bf16(std::bit_cast<float>(0xffffffffU)))));
}

TEST_CASE("fp16 widens exactly, subnormals and infinity included", "[core]") {
  const std::vector<uint16_t> halves{0x3c00, 0xc100, 0x0001, 0x7bff, 0x7c00};
  std::vector<float> values(halves.size());
  decode_floats(DType::f16, std::as_bytes(std::span(halves)), values);
  CHECK(values == std::vector<float>{1, -2.5, 0x1p-24F, 65504, std::numeric_limits<float>::infinity()});
}

TEST_CASE("a share of a count is not rounded up by floating-point noise", "[core]") {
  for (int percent = 0; percent <= 100; ++percent) CHECK(ceil_share(percent / 100.0, 100) == percent);
  CHECK(ceil_share(0.001, 10) == 1);
}

TEST_CASE("SHA-256 gives the standard's digest", "[core]") {
  CHECK(to_hex(sha256("abc")) == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST_CASE("text reads the same with any line ends, wherever a block ends", "[core]") {
  const ScratchFolder folder;
  const std::string line_end = GENERATE("\n", "\r\n", "\r");
  for (size_t shift = 0; shift < 16; ++shift) {
    std::string clean(shift, 'x');
    std::string saved = "\xef\xbb\xbf" + clean;
    while (std::ssize(clean) < 300 * kibi) {
      clean += "é語😀\n\n";
      saved.append("é語😀").append(line_end).append(line_end);
    }
    const Path path = folder.write("text", saved);
    REQUIRE((read_text_file(path, mebi) == clean));
    TextFile file(path);
    std::string joined;
    while (const auto line = file.next_line(kibi)) joined.append(*line).append("\n");
    REQUIRE((joined == clean));
  }
}

TEST_CASE("other encodings and oversized input are refused by name", "[core]") {
  const ScratchFolder folder;
  const auto refusal = [&](const std::string& contents) {
    return refusal_of([&] { read_text_file(folder.write("a.txt", contents), 100); });
  };
  CHECK_THAT(refusal("\xff\xfe"), ContainsSubstring("UTF-16"));
  CHECK_THAT(refusal("one\r\ncaf\xe9\n"), ContainsSubstring("a.txt:2: byte 0xe9"));
  CHECK_THAT(refusal(std::string("a\0b\0", 4)), ContainsSubstring("a.txt:1: byte 0x00"));
  CHECK_THAT(refusal(std::string(101, 'a')), ContainsSubstring("limit"));
  TextFile file(folder.write("b.txt", "short\n" + std::string(mebi, 'a')));
  CHECK(file.next_line(100) == "short");
  CHECK_THAT(refusal_of([&] { file.next_line(100); }), ContainsSubstring("b.txt:2: the line is longer"));
}

TEST_CASE("JSON faults name their place", "[core]") {
  const auto refusal = [](const std::string& text) { return refusal_of([&] { parse_json(text, "f"); }); };
  CHECK_THAT(refusal("{\n\"a\": 1,\n}"), ContainsSubstring("line 3"));
  CHECK_THAT(refusal("{\"a\": [1, 2"), ContainsSubstring("truncated"));
  CHECK_THAT(refusal(std::string(100000, '[')), ContainsSubstring("nested"));
  CHECK(parse_json("\"\\\"" + std::string(100, '[') + "\"", "f").is_string());
}

TEST_CASE("a user's text cannot steer the terminal", "[core]") {
  CHECK(printable("a\x1b[2J\r語\xff\n") == "a\\u001b[2J\\u000d語\\xff\n");
  CHECK(in_quotes("a\nb") == "'a\\nb'");
  CHECK(!find_invalid_utf8(in_quotes(std::string(99, 'a') + "語語")));
}

TEST_CASE("a damaged safetensors header is refused or stays inside the file", "[core]") {
  const ScratchFolder folder;
  const std::vector<TensorInfo> tensors{{"a", {3, 5}}, {"b", {7}}};
  const SafetensorsLayout layout = lay_out_safetensors(tensors, DType::bf16, {{"format", "pt"}});
  const std::string whole = layout.header + std::string(44, '\0');
  const auto read = [&](const std::string& contents) {
    const Path path = folder.write("m", contents);
    return read_safetensors_header(*local_files().open(path, OpenMode::read), path);
  };
  CHECK(read(whole).at("b").bytes == Range{layout.offsets[1], layout.file_bytes});
  for (size_t size = 0; size < whole.size(); ++size) {
    REQUIRE_THAT(refusal_of([&] { read(whole.substr(0, size)); }), ContainsSubstring("truncated"));
  }
  std::mt19937 generator(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string damaged = whole;
    damaged[generator() % layout.header.size()] = "0129-e.[]{}\",\x01"[generator() % 14];
    refusal_of([&] {
      for (const auto& entry : read(damaged)) REQUIRE(entry.second.bytes.end <= layout.file_bytes);
    });
  }
}

TEST_CASE("a safetensors header cannot claim more than its file could hold", "[core]") {
  const ScratchFolder folder;
  const auto refusal = [&](std::string_view header, uint64_t length) {
    const Path path =
        folder.write("m", std::string(reinterpret_cast<const char*>(&length), 8).append(header));
    return refusal_of([&] { read_safetensors_header(*local_files().open(path, OpenMode::read), path); });
  };
  CHECK_THAT(refusal("{}", 99'999'992), ContainsSubstring("it has 10 bytes of 100,000,000"));
  for (const std::string_view header :
       {R"({"a":{"dtype":"F32","shape":[4294967296,4294967296,0],"data_offsets":[0,0]}})",
        R"({"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})"}) {
    CHECK_THAT(refusal(header, header.size()), ContainsSubstring("small enough for a file"));
  }
}

TEST_CASE("the tensors of a safetensors file lie back to back", "[core]") {
  const auto [second, data_bytes, message] = GENERATE(table<std::string, size_t, std::string>({
      {"4,8", 8, "(accepted)"},
      {"0,4", 4, "the tensors 'a' and 'b' overlap"},
      {"2,6", 6, "the tensors 'a' and 'b' overlap"},
      {"5,9", 9, "the bytes before 'b' belong to no tensor"},
      {"4,8", 9, "the bytes at its end belong to no tensor"},
  }));
  const std::string header = R"({"a":{"dtype":"F32","shape":[],"data_offsets":[0,4]},)"
                             R"("empty":{"dtype":"F32","shape":[0],"data_offsets":[0,0]},)"
                             R"("b":{"dtype":"U8","shape":[4],"data_offsets":[)" +
                             second + "]}}";
  const uint64_t length = header.size();
  const ScratchFolder folder;
  const Path path = folder.write(
      "m", std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, 'x'));
  CHECK_THAT(refusal_of([&] { read_safetensors_header(*local_files().open(path, OpenMode::read), path); }),
             ContainsSubstring(message));
}

TEST_CASE("the bar fits any width, and drops its last details first", "[core]") {
  const Progress progress{"step 5/10", 0.5, {"loss 1.2345", "1,000 tokens/s", "0:05 left"}};
  for (int columns = 1; columns < 200; ++columns) {
    REQUIRE(std::ssize(render_bar(progress, columns)) < columns);
  }
  CHECK(render_bar(progress, 63) == "step 5/10 [#####-----]  loss 1.2345  1,000 tokens/s  0:05 left");
  CHECK(render_bar(progress, 30) == "step 5/10  loss 1.2345");
}

}  // namespace
}  // namespace zrun::test
