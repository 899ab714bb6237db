#include <set>

#include "data/corpus.h"
#include "data/sample_order.h"
#include "test/support/checks.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {
namespace {

using Ids = std::vector<int32_t>;

Ids tokens_of(const CachedSample& sample) {
  return {sample.view().tokens.begin(), sample.view().tokens.end()};
}
Ids labels_of(const CachedSample& sample) {
  return {sample.view().labels.begin(), sample.view().labels.end()};
}

struct DataFixture {
  Corpus load(const Path& path, RowType type = RowType::tokenized,
              ExcessLength excess = ExcessLength::drop) const {
    return {{.sources = {{.path = path.string(), .type = type, .allow_dropped = {"rows"}}},
             .limits = {1024, 4, excess},
             .model_folder = source_path("examples/tiny-llama"),
             .cache_folder = folder.path() / "cache"},
            [](double) {}};
  }

  Path cache_file() const {
    return folder.path() / "cache" / local_files().list(folder.path() / "cache").at(0);
  }

  ScratchFolder folder;
};

TEST_CASE("every epoch takes each training row once, in a new order, and never a validation row", "[data]") {
  const int64_t rows = GENERATE(2, 3, 16, 255, 256, 257, 5000);
  const SampleOrder order(rows, 0.1, 42, true);
  CHECK(order.validation_samples() == ceil_div(rows, 10));
  std::set<std::vector<int64_t>> distinct_orders;
  for (int64_t epoch = 0; epoch < 3; ++epoch) {
    std::vector<int64_t> taken(rows);
    for (int64_t i = 0; i < rows; ++i) {
      taken[i] = i < order.training_samples() ? order.training_sample(epoch, i)
                                              : order.validation_sample(i - order.training_samples());
    }
    distinct_orders.insert(taken);
    std::ranges::sort(taken);
    for (int64_t i = 0; i < rows; ++i) REQUIRE(taken[i] == i);
  }
  if (rows >= 16) CHECK(distinct_orders.size() == 3);
}

TEST_CASE("a shuffle puts each row first equally often", "[data]") {
  std::vector<int> firsts(7);
  for (int64_t epoch = 0; epoch < 7000; ++epoch) {
    ++firsts[SampleOrder(7, 0, 1, true).training_sample(epoch, 0)];
  }
  for (const int count : firsts) CHECK_THAT(count, WithinAbs(1000, 120));
}

TEST_CASE_METHOD(DataFixture, "pre-tokenized rows lose their padding, and every dropped row is counted",
                 "[data]") {
  const Path path = folder.write("rows.jsonl", R"({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}

{"input_ids": [0, 4.0, 5, 0, 0], "labels": [0, 4, 5, 0, 0], "attention_mask": [0, 1, 1, 0, 0]}
{"input_ids": [1, 2], "labels": [1, -100]}
{"input_ids": [], "labels": []}
{"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, 4, 5]})");
  const Corpus corpus = load(path);
  REQUIRE(corpus.size() == 2);
  CHECK(labels_of(corpus.sample(0)) == Ids{-100, -100, 3});
  CHECK(tokens_of(corpus.sample(1)) == Ids{4, 5});
  CHECK_THAT(
      corpus.summaries()[0],
      ContainsSubstring("1 row dropped as longer than sequence_len; 2 rows dropped for having no target"));
  CHECK(tokens_of(load(path, RowType::tokenized, ExcessLength::truncate).sample(2)) == Ids{1, 2, 3, 4});
  CHECK_THAT(refusal_of([&] { load(path, RowType::tokenized, ExcessLength::raise); }),
             ContainsSubstring("rows.jsonl:6: the row has 5 tokens"));
}

TEST_CASE_METHOD(DataFixture, "a bad row is named by file and line, and leaves no cache", "[data]") {
  const auto [row, message] = GENERATE(table<std::string, std::string>({
      {R"({"input_ids": [1, 1024]})", "input_ids[1] is 1024, outside the model's vocabulary (0 to 1023)"},
      {R"({"input_ids": [-100, 1]})", "input_ids[0] is -100"},
      {R"({"input_ids": [1, 4294967297]})", "input_ids[1] is 4294967297"},
      {R"({"input_ids": [1, 2], "labels": [1, -1]})", "labels[1] is -1"},
      {R"({"input_ids": [1, 2], "labels": [1]})", "'labels' has 1 entries but 'input_ids' has 2"},
      {R"({"input_ids": [1, 2.5]})", "input_ids[1] must be a whole number"},
      {R"({"input_ids": "1 2"})", "'input_ids' must be a list"},
      {R"({"input_ids": [1, 2, 3], "attention_mask": [1, 2, 2]})", "'attention_mask' must be ones"},
      {R"({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]})", "'position_ids' must be 0, 1, 2"},
      {R"({"input_ids": [1, 2], "completion_mask": [0, 1]})", "'completion_mask' is not supported"},
      {R"({"text": "words"})", "'input_ids' is missing; for rows of text, add 'type: completion'"},
      {R"({"input_ids": [1, 2)", "the JSON ends before it is complete"},
      {R"("input_ids": [1, 2])", "expected JSON Lines"},
  }));
  const Path path = folder.write("rows.jsonl", "\r\n\r\n" + row);
  CHECK_THAT(refusal_of([&] { load(path); }), ContainsSubstring("rows.jsonl:3: " + message));
  CHECK(local_files().list(folder.path() / "cache").empty());
}

TEST_CASE_METHOD(DataFixture, "a row that lost its labels is not trained in full", "[data]") {
  const Path path = folder.write("rows.jsonl", R"({"input_ids": [1, 2], "labels": [-100, 2]}
{"input_ids": [1, 2], "labels": null})");
  CHECK_THAT(refusal_of([&] { load(path); }),
             ContainsSubstring("rows.jsonl:2: only some rows have 'labels'"));
}

TEST_CASE_METHOD(DataFixture, "a cache is reused, replaced when stale or cut, and never trusted when damaged",
                 "[data]") {
  const Path path = folder.write("rows.jsonl", R"({"input_ids": [1, 2]})");
  load(path);
  const auto made_at = std::filesystem::last_write_time(cache_file());
  load(path);
  CHECK(std::filesystem::last_write_time(cache_file()) == made_at);

  folder.write("rows.jsonl", R"({"input_ids": [3, 45]})");
  CHECK(tokens_of(load(path).sample(0)) == Ids{3, 45});
  CHECK(local_files().list(folder.path() / "cache").size() == 1);

  std::filesystem::resize_file(cache_file(), std::filesystem::file_size(cache_file()) - 1);
  CHECK(tokens_of(load(path).sample(0)) == Ids{3, 45});

  local_files().open(cache_file(), OpenMode::update)->write_at(sizeof(TokenCacheHeader), bytes_of("\x07"));
  CHECK_THROWS_WITH(load(path).sample(0), ContainsSubstring("is damaged; delete it"));
}

TEST_CASE_METHOD(DataFixture, "a row's tokens are counted from the index, where no flipped bit passes",
                 "[data]") {
  const Path path = folder.write("rows.jsonl", R"({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}
                                                  {"input_ids": [1, 2, 3, 4], "labels": [1, 2, -100, 4]})");
  const auto counts_of = [&](int64_t row) {
    const TokenCounts counts = load(path).counts(row);
    return std::array{counts.total, counts.trainable, counts.targets};
  };
  CHECK(counts_of(0) == std::array<int64_t, 3>{3, 1, 1});
  CHECK(counts_of(1) == std::array<int64_t, 3>{4, 3, 2});

  const std::string whole = read_file(local_files(), cache_file(), mebi);
  const size_t index_end = whole.rfind(R"({"tallies")");
  for (size_t bit = 0; bit < 8 * sizeof(TokenCache::IndexEntry); ++bit) {
    std::string damaged = whole;
    char& byte = damaged[index_end - 1 - (bit / 8)];
    byte = static_cast<char>(byte ^ (1 << (bit % 8)));
    local_files().open(cache_file(), OpenMode::update)->write_at(0, bytes_of(damaged));
    REQUIRE_THROWS_WITH(counts_of(1), ContainsSubstring("is damaged; delete it"));
  }

  // A cache whose report is damaged is made again.
  std::string damaged = whole;
  damaged.back() = '!';
  local_files().open(cache_file(), OpenMode::update)->write_at(0, bytes_of(damaged));
  CHECK(counts_of(1) == std::array<int64_t, 3>{4, 3, 2});
  CHECK(read_file(local_files(), cache_file(), mebi) == whole);
}

TEST_CASE_METHOD(DataFixture, "a pattern takes its files in order, and a name with brackets is just a name",
                 "[data]") {
  folder.write("b.jsonl", R"({"input_ids": [2, 2]})");
  folder.write("a.jsonl", R"({"input_ids": [1, 1]})");
  const Path bracketed = folder.write("[ab].jsonl", R"({"input_ids": [3, 3]})");
  const Corpus both = load(folder.path() / "?.jsonl");
  CHECK(Ids{tokens_of(both.sample(0))[0], tokens_of(both.sample(1))[0]} == Ids{1, 2});
  CHECK(tokens_of(load(bracketed).sample(0))[0] == 3);
}

TEST_CASE("a pattern finds its paths wherever its first wildcard stands", "[data]") {
  using Paths = std::vector<std::string>;
  const Paths paths{"a.json", "a.jsonl", "a/1.json", "a/b/2.json", "a0/1.json", "b[1].json", "c*.json"};
  const std::map<std::string, Paths> cases{{"a.json", {"a.json"}},
                                           {"*.jsonl", {"a.jsonl"}},
                                           {"a/*", {"a/1.json"}},
                                           {"a/**/*.json", {"a/1.json", "a/b/2.json"}},
                                           {"a?/1.json", {"a0/1.json"}},
                                           {"[ab].json", {"a.json"}},
                                           {"b[1].json", {"b[1].json"}},
                                           {"c\\*.json", {"c*.json"}},
                                           {"**", paths},
                                           {"a", {}},
                                           {"z*", {}}};
  for (const auto& [pattern, found] : cases) {
    CAPTURE(pattern);
    CHECK(paths_matching(paths, pattern) == found);
  }
}

}  // namespace
}  // namespace zrun::test
