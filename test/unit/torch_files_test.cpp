#include <random>

#include "checkpoint/torch/torch_reader.h"
#include "checkpoint/torch/torch_writer.h"
#include "test/support/checks.h"
#include "test/support/torch_archives.h"

namespace zrun::test {
namespace {

using namespace std::string_literals;
using Kind = PickleValue::Kind;

std::string refusal_to_parse(const std::string& bytes) {
  return refusal_of([&] { const Pickle pickle(bytes, "x.pt"); });
}

TEST_CASE("zip entries come back as they were written, on 64-byte boundaries", "[torch_files]") {
  std::mt19937 random(GENERATE(1, 2, 3, 4, 5));
  std::map<std::string, std::string> entries{{"empty", ""}};
  for (int64_t count = draw(random, 0, 20); count > 0; --count) {
    std::string& bytes = entries[std::string(draw(random, 1, 130), 'n')];
    bytes.resize(draw(random, 0, 5000));
    std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
  }
  std::string archive = zip_up(entries);
  CHECK(unzip(archive) == entries);
  for (const ZipEntry& entry : read_zip_directory(StringFile(archive), "x.pt")) {
    CHECK(entry.bytes.begin % 64 == 0);
  }
}

TEST_CASE("a zip archive may have more entries than its old end record can count", "[torch_files]") {
  std::map<std::string, std::string> entries;
  for (int index = 0; index < 66'000; ++index) entries[std::to_string(index)] = "x";
  CHECK((unzip(zip_up(entries)) == entries));
}

TEST_CASE("every truncation of a zip archive is refused", "[torch_files]") {
  const std::string archive = zip_up({{"a/data.pkl", "abc"}, {"a/version", "3"}});
  for (size_t size = 0; size < archive.size(); ++size) {
    CHECK_THAT(refusal_of([&] { unzip(archive.substr(0, size)); }), ContainsSubstring("x.pt is truncated"));
  }
  CHECK_THAT(refusal_of([] { unzip("version https://git-lfs"); }), ContainsSubstring("not a zip archive"));
}

TEST_CASE("pickled values come back as they were written", "[torch_files]") {
  using namespace pickled;
  const std::vector<int64_t> integers{0,         -1,        255,      INT32_MAX, int64_t{INT32_MAX} + 1,
                                      INT32_MIN, INT64_MIN, INT64_MAX};
  const Pickle pickle(dump(dict({{"integers", integer_tuple(integers)},
                                 {"more", list({real(-0.1), boolean(true), none(), text("größe")})},
                                 {"call", call(global("a.b", "c"), {integer(4)})},
                                 {"object", instance(global("d", "E"), {{"f", real(1)}})}})),
                      "x.pt");
  const PickleValue& root = pickle.root();
  for (int64_t i = 0; i < std::ssize(integers); ++i) CHECK(root["integers"].at(i).integer == integers[i]);
  CHECK(root["more"].at(0).number() == -0.1);
  CHECK(root["more"].at(1).integer == 1);
  CHECK(root["more"].at(2).is_none());
  CHECK(root["more"].at(3).text == "größe");
  CHECK(root["call"].arguments_of("a.b", "c").at(0).integer == 4);
  CHECK(root["object"].callee->is_global("d", "E"));
  CHECK(root["absent"]["deeper"].at(3).is_none());
}

TEST_CASE("the oldest and the newest pickle protocol are read", "[torch_files]") {
  const Pickle oldest("(dp0\nVa\np1\n(lp2\nI-5\naL7L\naF0.5\naI01\nasVb\ng2\ns.", "x.pt");
  const PickleValue& numbers = oldest.root()["b"];
  CHECK(&numbers == &oldest.root()["a"]);
  CHECK(numbers.at(0).integer == -5);
  CHECK(numbers.at(1).integer == 7);
  CHECK(numbers.at(2).real == 0.5);
  CHECK(numbers.at(3).integer == 1);

  const Pickle newest(
      "\x80\x05\x95\0\0\0\0\0\0\0\0\x8c\x01m\x94\x8c\x01n\x93h\0\x8a\x09"
      "123456789\x87."s,
      "x.pt");
  CHECK(newest.root().at(0).is_global("m", "n"));
  CHECK(newest.root().at(1).text == "m");
  CHECK(newest.root().at(2).kind == Kind::opaque);
}

TEST_CASE("cycles, deep nesting and shared values cost a pickle nothing", "[torch_files]") {
  const Pickle cycle("]q\0h\0a."s, "x.pt");
  CHECK(&cycle.root().at(0) == &cycle.root());

  const Pickle deep("N" + std::string(1'000'000, '\x85') + ".", "x.pt");
  CHECK(deep.root().at(0).at(0).size() == 1);

  std::string doubling = "N";
  for (int level = 0; level < 1000; ++level) doubling += "2\x86";
  const Pickle shared(doubling + ".", "x.pt");
  CHECK(&shared.root().at(0) == &shared.root().at(1));
}

TEST_CASE("a bad or enormous pickle is refused with its defect", "[torch_files]") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "early end"},
      {"X\xff\xff\xff\xffz", "early end"},
      {"cmodule", "early end"},
      {"\x80\x06N.", "newer than 5"},
      {"\xff", "unknown opcode"},
      {"N(.", "missing operand"},
      {"Nt.", "missing mark"},
      {"}(Nu.", "key without a value"},
      {"NNa.", "takes none"},
      {"h\x01.", "reference to nothing"},
      {"Nr\xff\xff\xff\x7f.", "memo index"},
      {std::string(max_pickle_values + 1, 'N'), "2,097,152 values"},
      {"N" + std::string(max_pickle_operations, '2'), "4,194,304 operations"}};
  for (const auto& [bytes, defect] : cases) {
    CHECK_THAT(refusal_to_parse(bytes), ContainsSubstring("x.pt") && ContainsSubstring(defect));
  }
}

TEST_CASE("a tensor is refused if it leaves its storage or is not stored row by row", "[torch_files]") {
  std::string archive;
  TorchWriter writer(std::make_unique<StringFile>(archive), "x");
  const Pickled tensor = writer.begin_tensor(DType::bf16, {2, 3});
  writer.append(std::vector<float>(6));
  writer.finish(tensor);
  const auto refusal_with = [&](const Shape& old_sizes, const Shape& new_sizes) {
    std::string edited = archive;
    replace_in_pickle(edited, pickled::integer_tuple(old_sizes).opcodes,
                      pickled::integer_tuple(new_sizes).opcodes);
    const StringFile file(edited);
    const TorchReader reader(file, "x.pt");
    return refusal_of([&] { expect(reader.tensor(reader.root()).has_value(), "a tensor"); });
  };
  CHECK(refusal_with({2, 3}, {1, 3}) == "(accepted)");
  CHECK_THAT(refusal_with({2, 3}, {3, 3}), ContainsSubstring("larger than its storage"));
  CHECK_THAT(refusal_with({2, 3}, {gibi * 4, gibi * 4}), ContainsSubstring("shape of a tensor"));
  CHECK_THAT(refusal_with({2, 3}, {-2, 3}), ContainsSubstring("shape of a tensor"));
  CHECK_THAT(refusal_with({3, 1}, {1, 2}), ContainsSubstring("row by row"));
}

TEST_CASE("any stretch of a strided tensor reads in row-major order", "[torch_files]") {
  std::mt19937 random(1);
  std::vector<uint32_t> storage(mebi);
  std::iota(storage.begin(), storage.end(), 0);
  std::string bytes(reinterpret_cast<const char*>(storage.data()), storage.size() * 4);
  const StringFile file(bytes);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  for (int trial = 0; trial < 300; ++trial) {
    StridedLayout layout{.offset = 4 * below(9), .element_bytes = 4};
    for (int axis = 0; axis <= trial % 4; ++axis) {
      layout.shape.push_back(1 + below(9));
      layout.strides.push_back(below(int64_t{1} << below(15)));
    }
    const int64_t elements = TensorInfo{.shape = layout.shape}.elements();
    const int64_t first = below(elements);
    std::vector<uint32_t> want(below(elements - first + 1), layout.offset / 4);
    for (int64_t index = 0; index < std::ssize(want); ++index) {
      int64_t rest = first + index;
      for (size_t axis = layout.shape.size(); axis-- > 0; rest /= layout.shape[axis]) {
        want[index] += rest % layout.shape[axis] * layout.strides[axis];
      }
    }
    std::vector<uint32_t> got(want.size());
    read_strided(file, layout, first, std::as_writable_bytes(std::span(got)));
    REQUIRE(got == want);
  }
}

}  // namespace
}  // namespace zrun::test
