#include "comm/communicator.h"

#include "comm/call_ledger.h"

namespace zrun {
namespace {

class SingleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  std::vector<std::string> exchange(const std::string& message) override { return {message}; }
  void abort(int /*exit_status*/) override {}

  void all_reduce(Stream& /*stream*/, const Tensor& /*values*/) override {}
  void transfer(Stream& /*stream*/, Transfer /*pieces*/) override {}

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    copy(stream, whole, shard, shard.elements());
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    copy(stream, shard, whole, shard.elements());
  }

 private:
  static void copy(Stream& stream, const Tensor& from, const Tensor& to, int64_t elements) {
    if (from.data == to.data || elements == 0) return;
    stream.run(op::Convert{from.shaped(1, elements), to.shaped(1, elements)});
  }
};

}  // namespace

void Communicator::all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming) {
  record({Call::Kind::all_to_all, stored_bytes(incoming.type, incoming.columns), incoming.rows});
  transfer(stream, all_to_all_pieces(rank(), ranks(), outgoing, incoming));
}

std::unique_ptr<Communicator> make_single_rank_communicator() { return std::make_unique<SingleRank>(); }

}  // namespace zrun
