#include <hwy/targets.h>
#include <lz4frame.h>

#include <boost/crc.hpp>
#include <cstring>
#include <numeric>
#include <random>

#include "core/hash.h"
#include "core/json.h"
#include "core/random.h"
#include "hub_upload/xet/gear_table.h"
#include "hub_upload/xet/hashes.h"
#include "hub_upload/xet/shard.h"
#include "hub_upload/xet/xorb.h"
#include "test/support/checks.h"

namespace zrun::test {
namespace {

using xet::Chunk;

constexpr size_t record_bytes = 48;

std::string fixture(const std::string& name) {
  return read_file(local_files(), Path(ZRUN_SOURCE_DIR) / "test/fixtures/xet" / name, mebi);
}

std::string splitmix(size_t size, uint64_t seed) {
  std::string bytes(size, 0);
  for (size_t offset = 0; offset < size; offset += 8) {
    const uint64_t word = mix64(seed += 0x9e3779b97f4a7c15U);
    std::memcpy(&bytes[offset], &word, std::min<size_t>(8, size - offset));
  }
  return bytes;
}

std::string numbered_lines(int count) {
  std::string text;
  for (int line = 0; line < count; ++line) text += fmt::format("line {}\n", line);
  return text;
}

std::string random_words(size_t size) {
  constexpr std::array message{"the ",    "gradient ", "of ",        "a ",
                               "shard, ", "is ",       "reduced.\n", "optimizer "};
  std::mt19937 random(1);
  std::string text;
  while (text.size() < size) text += message[random() % message.size()];
  return text;
}

std::string normal_weights(DType type, size_t size) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::string bytes;
  while (bytes.size() < size) {
    const auto value = std::bit_cast<std::array<char, 4>>(normal(random));
    bytes.append(value.end() - element_bytes(type), value.end());
  }
  return bytes.substr(0, size);
}

// The inputs of vectors.json.
std::string input_named(const std::string& name) {
  if (name == "empty") return "";
  if (name == "hello") return "Hello World!";
  if (name == "rand-8191") return splitmix(8191, 1);
  if (name == "rand-1000000") return splitmix(1000000, 0);
  if (name == "rand-5000003") return splitmix(5000003, 7);
  if (name == "rand-150000001") return splitmix(150000001, 3);
  if (name == "const-1000000") return std::string(1000000, 59);
  if (name == "text-3000") return numbered_lines(3000);
  REQUIRE(name == "floats-20003");
  std::string bytes = splitmix(20003, 2);
  for (size_t i = 2; i < bytes.size(); i += 4) bytes[i] &= 3;
  for (size_t i = 3; i < bytes.size(); i += 4) bytes[i] = 0x3c;
  return bytes;
}

template <class Check>
void on_every_simd_target(const Check& check) {
  struct Restore {
    ~Restore() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    CAPTURE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
}

std::vector<Chunk> chunks_of(std::string_view data) {
  std::vector<Chunk> chunks;
  for (auto rest = bytes_of(data); !rest.empty(); rest = rest.subspan(chunks.back().size)) {
    chunks.push_back(xet::hash_chunk(rest.first(xet::first_chunk_size(rest))));
  }
  return chunks;
}

std::vector<Chunk> random_chunks(size_t count, uint64_t seed) {
  std::vector<Chunk> chunks(count);
  for (size_t i = 0; i < count; ++i) chunks[i] = xet::hash_chunk(bytes_of(splitmix(8 + i % 99, seed + i)));
  return chunks;
}

int64_t plain_first_chunk_size(std::string_view data) {
  uint64_t hash = 0;
  int64_t size = 0;
  for (const char byte : data) {
    hash = (hash << 1) + xet::gear_table[static_cast<unsigned char>(byte)];
    ++size;
    if (size == 131072 || (size >= 8192 && hash >> 48 == 0)) break;
  }
  return size;
}

// Groups a whole level at a time.
xet::Hash plain_root(std::vector<Chunk> level) {
  constexpr xet::Blake3Key node_key{0x01, 0x7e, 0xc5, 0xc7, 0xa5, 0x47, 0x29, 0x96, 0xfd, 0x94, 0x66,
                                    0x66, 0xb4, 0x8a, 0x02, 0xe6, 0x5d, 0xdd, 0x53, 0x6f, 0x37, 0xc7,
                                    0x6d, 0xd2, 0xf8, 0x63, 0x52, 0xe6, 0x4a, 0x53, 0x71, 0x3f};
  while (level.size() > 1) {
    std::vector<Chunk> parents;
    for (std::span<const Chunk> rest = level; !rest.empty();) {
      const size_t most = std::min<size_t>(rest.size(), 9);
      size_t members = std::min<size_t>(most, 3);
      while (members < most && std::to_integer<int>(rest[members - 1].hash[24]) % 4 != 0) ++members;
      std::string lines;
      int64_t size = 0;
      for (const Chunk& member : rest.first(members)) {
        lines += fmt::format("{} : {}\n", xet::to_text(member.hash), member.size);
        size += member.size;
      }
      parents.push_back({xet::keyed_blake3(node_key, bytes_of(lines)), size});
      rest = rest.subspan(members);
    }
    level = parents;
  }
  return level.front().hash;
}

uint32_t number_at(std::string_view bytes, size_t offset, size_t width) {
  REQUIRE(offset + width <= bytes.size());
  uint32_t number = 0;
  std::memcpy(&number, &bytes[offset], width);
  return number;
}

std::string decode_frame(std::string_view frame, size_t size) {
  LZ4F_dctx* context = nullptr;
  LZ4F_createDecompressionContext(&context, LZ4F_VERSION);
  std::string bytes(size + 1, 0);
  size_t written = bytes.size();
  size_t read = frame.size();
  const size_t status = LZ4F_decompress(context, bytes.data(), &written, frame.data(), &read, nullptr);
  LZ4F_freeDecompressionContext(context);
  REQUIRE(status == 0);
  REQUIRE(read == frame.size());
  return bytes.substr(0, written);
}

std::string ungroup(std::string_view grouped) {
  std::string bytes(grouped.size(), 0);
  size_t next = 0;
  for (size_t group = 0; group < 4; ++group) {
    for (size_t offset = group; offset < bytes.size(); offset += 4) bytes[offset] = grouped[next++];
  }
  return bytes;
}

struct Decoded {
  std::string data;
  std::vector<int64_t> sizes;
  std::set<uint32_t> schemes;
  double ratio;
};

Decoded decode_xorb(std::string_view body) {
  Decoded decoded{};
  for (std::string_view rest = body; !rest.empty();) {
    const uint32_t scheme = number_at(rest, 4, 1);
    const uint32_t size = number_at(rest, 5, 3);
    const std::string_view payload = rest.substr(8, number_at(rest, 1, 3));
    REQUIRE((number_at(rest, 0, 1) == 0 && scheme <= 2 && payload.size() <= size));
    const std::string chunk = scheme == 0 ? std::string(payload) : decode_frame(payload, size);
    REQUIRE(chunk.size() == size);
    decoded.data += scheme == 2 ? ungroup(chunk) : chunk;
    decoded.sizes.push_back(size);
    decoded.schemes.insert(scheme);
    rest = rest.substr(8 + payload.size());
  }
  decoded.ratio = static_cast<double>(body.size()) / static_cast<double>(decoded.data.size());
  return decoded;
}

Decoded round_trip(const std::string& data, const std::vector<Chunk>& chunks) {
  std::vector<char> buffer(xet::xorb_headroom_bytes + data.size());
  std::ranges::copy(data, buffer.begin() + xet::xorb_headroom_bytes);
  const size_t size = xet::encode_xorb_in_place(std::as_writable_bytes(std::span(buffer)), chunks);
  Decoded decoded = decode_xorb({buffer.data(), size});
  REQUIRE((decoded.data == data));
  REQUIRE(std::ranges::equal(decoded.sizes, chunks, {}, {}, &Chunk::size));
  return decoded;
}

Decoded round_trip(const std::string& data) { return round_trip(data, chunks_of(data)); }

TEST_CASE("keyed BLAKE3 gives the known answers on every instruction set", "[xet]") {
  const Json answers = Json::parse(fixture("blake3.json"));
  xet::Blake3Key key;
  std::iota(key.begin(), key.end(), 0);
  on_every_simd_target([&] {
    for (const auto& [size, expected] : answers.items()) {
      CAPTURE(size);
      const auto digest = xet::keyed_blake3(key, bytes_of(splitmix(std::stoul(size), 0)));
      CHECK(to_hex({reinterpret_cast<const char*>(digest.data()), digest.size()}) ==
            expected.get<std::string>());
    }
  });
}

TEST_CASE("chunks, hashes and shards equal those of the official client", "[xet]") {
  for (const Json& expected : Json::parse(fixture("vectors.json"))) {
    const std::string name = expected["name"];
    CAPTURE(name);
    const std::string data = input_named(name);
    const std::string digest = sha256(data);
    REQUIRE(to_hex(digest) == expected["sha256"].get<std::string>());

    const std::vector<Chunk> chunks = chunks_of(data);
    REQUIRE(chunks.size() == expected["chunk_count"].get<size_t>());
    std::vector<int64_t> ends;
    std::vector<std::string> hashes;
    for (const Chunk& chunk : chunks) {
      ends.push_back((ends.empty() ? 0 : ends.back()) + chunk.size);
      hashes.push_back(xet::to_text(chunk.hash));
    }
    if (expected.contains("chunk_ends")) CHECK(Json(ends) == expected["chunk_ends"]);
    if (expected.contains("chunk_hashes")) CHECK(Json(hashes) == expected["chunk_hashes"]);

    // hf_xet packs repeated chunks differently.
    const bool same_packing = name != "const-1000000";
    xet::ShardBuilder builder;
    std::span<const Chunk> rest = chunks;
    for (const Json& term : expected["terms"]) {
      const auto xorb = rest.first(term["end"]);
      rest = rest.subspan(xorb.size());
      CHECK(xet::to_text(xet::verification_hash(xorb)) == term["verification"].get<std::string>());
      if (same_packing || rest.empty()) {
        CHECK(xet::to_text(xet::xorb_hash(xorb)) == term["xorb"].get<std::string>());
      }
      builder.add_xorb(xorb);
    }
    const xet::Hash file_hash = builder.end_file(data.empty() ? std::string(32, 0) : digest);
    const std::string shard = builder.take_shard();
    CHECK(xet::to_text(file_hash) == expected["file_hash"].get<std::string>());
    // hf_xet lists several xorbs in an order of its own.
    if (expected["terms"].size() <= 1) {
      CHECK(to_hex(sha256(shard)) == expected["upload_shard_sha256"].get<std::string>());
    }
    if (name == "hello" || name == "rand-1000000") {
      CHECK(to_hex(shard) == to_hex(fixture(name + ".shard")));
    }
  }
}

TEST_CASE("a chunk ends where a plain loop ends it", "[xet]") {
  const std::string data = splitmix(4 * mebi, 5);
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const auto part = std::string_view(data).substr(random() % data.size(), random() % (160 * kibi));
    REQUIRE(xet::first_chunk_size(bytes_of(part)) == plain_first_chunk_size(part));
  }
}

TEST_CASE("boundaries next to the size limits and the file's end are exact", "[xet]") {
  const std::string noise = splitmix(xet::max_chunk_bytes, 0);
  const std::string boundary = noise.substr(plain_first_chunk_size(noise) - 64, 64);
  for (const int64_t limit : {xet::min_chunk_bytes, xet::max_chunk_bytes}) {
    for (int64_t end = limit - 40; end <= limit + 40; ++end) {
      CAPTURE(end);
      const std::string data = std::string(end - 64, 0).append(boundary).append(boundary);
      for (const int64_t size : {end - 1, end, end + 1, end + 17, end + 64}) {
        const auto part = std::string_view(data).substr(0, size);
        REQUIRE(xet::first_chunk_size(bytes_of(part)) == plain_first_chunk_size(part));
      }
    }
  }
}

TEST_CASE("a file's hash does not depend on how its chunks arrive", "[xet]") {
  for (size_t count = 1; count < 3000; count += count < 200 ? 1 : 397) {
    CAPTURE(count);
    const std::vector<Chunk> chunks = random_chunks(count, 1000 * count);
    const xet::Hash root = plain_root(chunks);
    REQUIRE(xet::xorb_hash(chunks) == root);
    for (const int64_t step : {1, 2, 9, 64, 3000}) {
      xet::FileHasher hasher;
      for_each_chunk({0, std::ssize(chunks)}, step,
                     [&](Range part) { hasher.add(std::span(chunks).subspan(part.begin, part.size())); });
      REQUIRE(hasher.finish() == xet::keyed_blake3({}, root));
    }
  }
}

TEST_CASE("the tests' decoder reads the official client's xorbs", "[xet]") {
  uint32_t scheme = 0;
  for (const std::string name : {"hello", "text-3000", "floats-20003"}) {
    const Decoded decoded = decode_xorb(fixture(name + ".xorb"));
    CHECK((decoded.data == input_named(name)));
    CHECK(decoded.schemes == std::set{scheme++});
  }
}

TEST_CASE("each kind of data gets the scheme that suits it", "[xet]") {
  const auto check = [](const std::string& data, uint32_t scheme, double worst_ratio) {
    const Decoded decoded = round_trip(data);
    CHECK(decoded.schemes == std::set{scheme});
    CHECK(decoded.ratio < worst_ratio);
  };
  check(splitmix(mebi, 1), 0, 1.001);
  check(random_words(mebi), 1, 0.6);
  check(std::string(mebi, 0), 1, 0.01);
  check(normal_weights(DType::bf16, mebi), 2, 0.88);
  check(normal_weights(DType::f32, mebi), 2, 0.95);
}

TEST_CASE("the scheme follows the data within a xorb", "[xet]") {
  const Decoded decoded =
      round_trip(splitmix(mebi + 1, 1) + normal_weights(DType::bf16, mebi + 1) + random_words(mebi) +
                 splitmix(mebi, 2) + std::string(2 * mebi, 0) + normal_weights(DType::f32, mebi + 3));
  CHECK(decoded.schemes == std::set<uint32_t>{0, 1, 2});
  CHECK(decoded.ratio < 0.75);
}

TEST_CASE("chunks of any length survive, whatever the probe chose", "[xet]") {
  const std::array sources{normal_weights(DType::bf16, mebi), random_words(mebi), splitmix(mebi, 3),
                           std::string(mebi, 7)};
  on_every_simd_target([&] {
    std::mt19937 random(3);
    for (const std::string& probed : sources) {
      for (int64_t size = 1; size <= xet::max_chunk_bytes; size += size < 140 ? 1 : size / 2 + 1) {
        const std::string& next = sources[random() % sources.size()];
        const int64_t largest = xet::max_chunk_bytes - size % 4;
        round_trip(probed.substr(0, size), {{.size = size}});
        round_trip(probed.substr(0, 9001) + next.substr(0, size), {{.size = 9001}, {.size = size}});
        if (size > 140) {
          round_trip(probed.substr(0, size) + next.substr(0, largest), {{.size = size}, {.size = largest}});
        }
      }
    }
  });
}

TEST_CASE("the headroom suffices for the most chunks, none of which shrinks", "[xet]") {
  std::vector<Chunk> chunks(1025, {.size = xet::min_chunk_bytes});
  chunks.back().size = 1;
  CHECK(round_trip(splitmix(xet::max_xorb_bytes + 1, 4), chunks).schemes == std::set<uint32_t>{0});
}

TEST_CASE("chunks that do not fit the buffer are refused", "[xet]") {
  std::vector<std::byte> buffer(xet::xorb_headroom_bytes + mebi);
  CHECK_THROWS(xet::encode_xorb_in_place(buffer, std::vector<Chunk>(1026, {.size = 1})));
  CHECK_THROWS(xet::encode_xorb_in_place(buffer, std::vector<Chunk>(9, {.size = xet::max_chunk_bytes})));
  CHECK_THROWS(xet::encode_xorb_in_place(buffer, std::vector<Chunk>(1, {.size = xet::max_chunk_bytes + 1})));
}

TEST_CASE("a repeated xorb is a new term but is listed once, even across shards", "[xet]") {
  const std::vector<Chunk> first = random_chunks(3, 0);
  const std::vector<Chunk> second = random_chunks(5, 100);
  const auto records = [](const std::string& shard, size_t begin, size_t count) {
    return to_hex(shard.substr(begin * record_bytes, count * record_bytes));
  };

  xet::ShardBuilder at_once;
  for (const auto& xorb : {first, first, second, first}) at_once.add_xorb(xorb);
  CHECK(at_once.listed_bytes() == (4 + 6) * record_bytes);
  // Header, file, 4 terms, 4 verifications, SHA-256, end; listings of 4 and 6 records, end.
  const xet::Hash file_hash = at_once.end_file(sha256("file"));
  const std::string whole = at_once.take_shard();
  REQUIRE(whole.size() == 23 * record_bytes);
  CHECK(number_at(whole, record_bytes + 36, 4) == 4);
  CHECK(records(whole, 2, 1) == records(whole, 5, 1));
  const std::string end = records(whole, 22, 1);

  xet::ShardBuilder in_parts;
  in_parts.add_xorb(first);
  const std::string ahead = in_parts.take_shard();
  CHECK(to_hex(ahead) == records(whole, 0, 1) + end + records(whole, 12, 4) + end);
  CHECK(in_parts.listed_bytes() == 0);
  for (const auto& xorb : {first, second, first}) in_parts.add_xorb(xorb);
  CHECK(in_parts.end_file(sha256("file")) == file_hash);
  CHECK(to_hex(in_parts.take_shard()) == records(whole, 0, 12) + records(whole, 16, 7));
}

TEST_CASE("the folded CRC equals the plain one at any length, on every instruction set", "[xet]") {
  CHECK(xet::crc64_nvme(std::as_bytes(std::span(std::string_view("123456789")))) == 0xae8b14860a799888);
  std::mt19937 random(1);
  std::vector<std::byte> bytes(5000);
  for (std::byte& value : bytes) value = static_cast<std::byte>(random());
  on_every_simd_target([&] {
    for (size_t size = 0; size < 4900; size += size < 300 ? 1 : 97) {
      const std::span part = std::span(bytes).subspan(size % 17, size);
      boost::crc_optimal<64, 0xad93d23594c93659, UINT64_MAX, UINT64_MAX, true, true> plain;
      plain.process_bytes(part.data(), part.size());
      CHECK(xet::crc64_nvme(part) == plain.checksum());
    }
  });
}

}  // namespace
}  // namespace zrun::test
