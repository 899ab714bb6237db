#include <random>

#include "core/hash.h"
#include "hub_upload/api/digests.h"
#include "hub_upload/api/patterns.h"
#include "hub_upload/transfer_display.h"
#include "hub_upload/up/source_file.h"
#include "test/support/checks.h"
#include "test/support/scratch_folder.h"

namespace zrun::hub {
namespace {

using test::ContainsSubstring;

TEST_CASE("a checked read of any range fails exactly if a piece that it touches is damaged", "[hub_api]") {
  const std::string written = "0123456789abc";
  const std::array<Range, 4> pieces{{{0, 4}, {4, 5}, {5, 11}, {11, 13}}};
  KnownDigests digests;
  for (const Range piece : pieces) {
    digests.pieces.push_back({piece.end, sha256(written.substr(piece.begin, piece.size()))});
  }
  const int64_t block_bytes = GENERATE(1, 3, 13);
  const int64_t flipped = GENERATE(0, 3, 4, 5, 8, 10, 12);
  std::string found = written;
  found[flipped] ^= 1;
  const SourceFile source{"file", "file", {.size = std::ssize(found)}, &digests, &found};
  const std::unique_ptr<File> file = source.open({});
  const Range damaged = *std::ranges::find_if(pieces, [&](Range piece) { return piece.end > flipped; });
  for (int64_t begin = 0; begin < std::ssize(found); ++begin) {
    for (int64_t end = begin + 1; end <= std::ssize(found); ++end) {
      CAPTURE(block_bytes, flipped, begin, end);
      const CheckedReader reader(source, *file, {begin, end});
      const auto read = [&] {
        std::string bytes(found.size(), '\0');
        for_each_chunk({begin, end}, block_bytes, [&](Range block) {
          reader.read_at(block.begin,
                         std::as_writable_bytes(std::span(bytes)).subspan(block.begin, block.size()));
        });
        return bytes.substr(begin, end - begin);
      };
      if (damaged.overlap({begin, end}).empty()) {
        CHECK(read() == written.substr(begin, end - begin));
        CHECK(read() == written.substr(begin, end - begin));  // As when a request is repeated.
      } else {
        CHECK_THROWS_AS(read(), DamagedFile);
      }
    }
  }
}

TEST_CASE("a SHA-256 that is saved and restored gives the same digest", "[hub_api]") {
  std::mt19937 random(1);
  std::string bytes(1000, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (int64_t cut = 0; cut <= 200; ++cut) {
    ResumableSha256 first;
    first.update(bytes_of(bytes).first(cut));
    ResumableSha256 second(first.state(), cut);
    second.update(bytes_of(bytes).subspan(cut));
    REQUIRE(second.finish() == sha256(bytes));
  }
}

TEST_CASE("a saved SHA-256 counts more than 32 bits", "[hub_api]") {
  const std::vector<std::byte> block(mebi);
  ResumableSha256 first;
  for (int blocks = 0; blocks < 513; ++blocks) first.update(block);
  ResumableSha256 second(first.state(), 513 * mebi);
  CHECK(second.finish() == first.finish());
}

TEST_CASE("the wait that a server asks for is read from either header", "[hub_api]") {
  const auto wait_s = [](Headers headers) {
    return requested_wait_s({.status = 429, .headers = std::move(headers)});
  };
  CHECK(wait_s({{"ratelimit", R"("api";r=0;t=55)"}, {"retry-after", "3"}}) == 56);
  CHECK(wait_s({{"ratelimit", R"("pages";r=9;t=200, "api"; r=0; t=7)"}}) == 8);
  CHECK(wait_s({{"ratelimit", R"("api";r=10;t=55)"}, {"retry-after", "3"}}) == 3);
  CHECK(wait_s({{"retry-after", "Wed, 21 Oct 2015 07:28:00 GMT"}}) == 0);
  CHECK_FALSE(wait_s({{"retry-after", "-1"}}));
  CHECK_FALSE(wait_s({}));
}

TEST_CASE("without a header, the wait is read from the words of a 429", "[hub_api]") {
  const auto wait_s = [](int status, std::string message) {
    return requested_wait_s({.status = status, .body = std::move(message)});
  };
  CHECK(wait_s(429, "At most 5 hours of work (128 per hour). You can retry this action in 25 minutes.") ==
        1500);
  CHECK(wait_s(429, "Try again in about an hour") == 3600);
  CHECK_FALSE(wait_s(429, "Too many requests; retry later"));
  CHECK_FALSE(wait_s(500, "Retry in 25 minutes"));
}

TEST_CASE("the certificates of each distribution are found", "[hub_api]") {
  const test::ScratchFolder root;
  CHECK_FALSE(system_ca_file(root.path()));
  const Path file =
      root.path() / GENERATE("etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt",
                             "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "etc/ssl/ca-bundle.pem");
  local_files().make_folders(file.parent_path());
  write_file(local_files(), file, "");
  CHECK(system_ca_file(root.path()) == file);
}

TEST_CASE("replies are sorted into transient and final", "[hub_api]") {
  for (const int status : {408, 429, 500, 502, 503, 504, 520}) CHECK(is_transient({.status = status}));
  for (const int status : {200, 400, 401, 403, 404, 409, 412, 501}) {
    CHECK_FALSE(is_transient({.status = status}));
  }
  CHECK(is_transient({.status = 400, .body = "<Error><Code>RequestTimeout</Code></Error>"}));
  CHECK(is_transient({.status = 409, .body = "another conflicting operation is in progress"}));
  CHECK_FALSE(is_transient({.network_error = NetworkError::bad_certificate}));
}

TEST_CASE("patterns and repository names follow the official client", "[hub_api]") {
  const auto matches_any = [](const std::string& path, const std::vector<std::string>& patterns) {
    return Patterns(patterns).match(path);
  };
  CHECK(matches_any("a/b/c.bin", {"*.bin"}));
  CHECK(matches_any("a/b/c.bin", {"a/b", "./a/b/c.bin"}));
  CHECK(matches_any("a[1]*.bin", {literal_pattern("a[1]*.bin")}));
  CHECK(matches_any("a/b/c.bin", {"a/"}));
  CHECK(matches_any(".env", {"*"}));
  CHECK(matches_any("模.txt", {"?.txt"}));
  CHECK_FALSE(matches_any("a/b/c.bin", {"c.bin", "a", "*.BIN"}));
  CHECK(Patterns({"a/"}).match_all_in("a/b"));
  CHECK_FALSE(Patterns({"a", "a?", "a/*.bin"}).match_all_in("a"));
  CHECK(is_repo_name("Org_1/model-v1.5"));
  for (const char* name : {"model", "a/b/c", "./b", "a/b.", "a/b--c", "a/b.git", "a/é", "a/b?c", "/b"}) {
    CHECK_FALSE(is_repo_name(name));
  }
}

TEST_CASE("the lines of a transfer fit any terminal, and line up", "[hub_api]") {
  TransferProgress progress{
      .total = {.phase = "sending", .size_bytes = 111'000'000'000}, .files_done = 36, .files = 41};
  for (const char* path :
       {"a", "step-100/bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt", "模型/重み😀é\n\x1b.bin"}) {
    progress.active.push_back({.path = path, .phase = "sending", .size_bytes = 22'200'000'000});
  }
  for (int columns = 2; columns <= 200; ++columns) {
    CAPTURE(columns);
    TransferLines lines;
    progress.active[1].done_bytes = 0;
    lines.render(progress, columns, 0);
    progress.active[1].done_bytes = 12 * mebi;
    std::set<int64_t> widths;
    for (const Progress& line : lines.render(progress, columns, 1)) {
      const std::string bar = render_bar(line, columns);
      REQUIRE(printable_line(bar) == bar);
      widths.insert(display_width(bar));
    }
    REQUIRE(*widths.rbegin() < columns);
    if (columns >= 12) REQUIRE(widths.size() == 1);
  }
}

TEST_CASE("shortened names keep the part in which they differ", "[hub_api]") {
  TransferProgress progress{.files = 2};
  for (const int rank : {3, 4}) {
    progress.active.push_back(
        {fmt::format("global_step100/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt", rank)});
  }
  for (int columns = 24; columns <= 200; ++columns) {
    CAPTURE(columns);
    REQUIRE_THAT(TransferLines().render(progress, columns, 0)[0].label, ContainsSubstring("k_3"));
  }
}

TEST_CASE("rates leave out what an earlier run had sent", "[hub_api]") {
  TransferProgress progress{.active = {{"a.bin", "sending", 0, 10 * gibi, 0}}, .files = 1};
  TransferLines lines;
  lines.render(progress, 0, 0);
  progress.active[0].kept_bytes = 9 * gibi;
  progress.active[0].done_bytes = 9 * gibi + 8 * mebi;
  const std::vector<std::string> expected{"sending", "90%", "9.0 GiB/10.0 GiB", "8.0 MiB/s", "2:07 left"};
  CHECK(lines.render(progress, 0, 1)[0].details == expected);
}

TEST_CASE("bars are erased whole, also in a terminal that is low or was narrowed", "[hub_api]") {
  std::string written;
  int columns = 80;
  ProgressDisplay display({.write = [&](std::string_view text) { written = text; },
                           .columns = [&] { return columns; },
                           .rows = [] { return 3; }});
  display.show_all(std::vector<Progress>{{"first"}, {"second"}, {"total"}});
  CHECK_THAT(written,
             ContainsSubstring("first") && ContainsSubstring("total") && !ContainsSubstring("second"));
  columns = 20;
  display.clear();
  CHECK(std::ranges::count(written, 'A') == 4);
}

}  // namespace
}  // namespace zrun::hub
