#include "hub_upload/self_test/xet_checks.h"

#include "core/hash.h"
#include "hub_upload/up/xorb_writer.h"
#include "hub_upload/xet/shard.h"
#include "hub_upload/xet/xorb.h"

namespace zrun::hub {
namespace {

// A file of one chunk, which is also a xorb.
class Sample {
 public:
  Sample() : content_(fresh_noise(xet::min_chunk_bytes)), chunks_{xet::hash_chunk(bytes_of(content_))} {}

  xet::Hash hash() const { return xet::xorb_hash(chunks_); }

  bool write(XorbWriter& writer, ProgressBoard& board, const Stop& stop) const {
    const std::string bytes = body();
    ProgressBoard::Line line(board, "a xorb", std::ssize(content_));
    ProgressBoard::Share share(line, std::ssize(content_));
    return writer.write({"send a xorb", hash(), [&] { return bytes_of(bytes); }}, share, stop);
  }

  std::string body() const {
    std::string buffer = std::string(xet::xorb_headroom_bytes, '\0') + content_;
    buffer.resize(xet::encode_xorb_in_place(std::as_writable_bytes(std::span(buffer)), chunks_));
    return buffer;
  }

  std::string shard() const {
    xet::ShardBuilder builder;
    builder.add_xorb(chunks_);
    return builder.finish(sha256(content_)).body;
  }

 private:
  std::string content_;
  std::vector<xet::Chunk> chunks_;
};

}  // namespace

bool check_xet_store(const Destination& destination, Findings& findings, const Stop& stop) {
  ProgressBoard& board = destination.repo.link().board();
  XetStore store(destination);
  XorbWriter writer(store);
  const Sample sample;
  std::optional<std::string> obstacle;
  const bool is_answered = findings.attempt("xet", [&] {
    obstacle = store.why_not_offered(stop);
    if (!obstacle) obstacle = store.why_not_reachable(stop);
    try {
      if (!obstacle) sample.write(writer, board, stop);
    } catch (const XetUnavailable& reason) {
      obstacle = reason.what();
    }
    findings.answer("xet", !obstacle, "the store takes xorbs",
                    obstacle.value_or("") + ", so files go by LFS");
  });
  if (!is_answered || obstacle) return false;

  findings.answer("xorb grants", writer.has_used_grants(), "offered",
                  "not usable, so xorbs go by the direct POST");
  findings.attempt("unreferenced xorbs", [&] {
    const bool head_tells = store.has_xorb(sample.hash(), stop);
    const bool is_spared = !sample.write(writer, board, stop);
    findings.answer("xorb HEAD", head_tells, "finds a xorb that no shard names",
                    "does not find a xorb that no shard names");
    findings.answer("unreferenced xorbs", is_spared, "are not sent twice, so a new machine resumes an upload",
                    "are sent again, so only the journal resumes an upload");
  });
  findings.attempt("direct POST", [&] {
    const Sample other;
    const std::string body = other.body();
    const HttpResponse response =
        store.call("send a xorb", direct_xorb_post(other.hash(), bytes_of(body)), stop);
    findings.answer("direct POST", response.ok(), "takes a xorb without a grant", explain(response));
  });
  findings.check("refused shard", [&] {
    const std::optional<XetStore::Objection> objection =
        store.post_shard("send a shard", Sample().shard(), stop);
    if (!objection) throw SystemError("the store accepts a file whose xorb was never sent");
    return "for a missing xorb, " + objection->text;
  });
  return true;
}

}  // namespace zrun::hub
