#include "python/bindings.h"

#include <nanobind/ndarray.h>

namespace zrun::python {
namespace {

// A non-owning DLPack capsule of the tensor's bytes.
nb::object as_dlpack(const Tensor& tensor) {
  return nb::ndarray<uint8_t, nb::device::cpu>(tensor.data, {static_cast<size_t>(tensor.bytes())})
      .cast(nb::rv_policy::reference);
}

nb::list as_pairs(const std::vector<Transfer::Piece>& pieces) {
  nb::list pairs;
  for (const auto& [peer, vector] : pieces) pairs.append(nb::make_tuple(peer, as_dlpack(vector)));
  return pairs;
}

class HostedCommunicator final : public Communicator {
 public:
  explicit HostedCommunicator(nb::object peers)
      : peers_(std::move(peers)),
        rank_(nb::cast<int>(peers_.attr("rank"))),
        ranks_(nb::cast<int>(peers_.attr("ranks"))) {}

  ~HostedCommunicator() override {
    const nb::gil_scoped_acquire locked;
    peers_.reset();
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  void all_reduce(Stream& stream, const Tensor& values) override {
    enqueue_python(stream, [this, values] { peers_.attr("all_reduce")(as_dlpack(values)); });
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    enqueue_python(stream, [this, parts = whole.shaped(ranks_, shard.elements()), shard] {
      peers_.attr("reduce_scatter")(as_dlpack(parts), as_dlpack(shard));
    });
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    const Tensor parts = whole.shaped(ranks_, shard.elements());
    const Tensor own = parts.row_range({rank_, rank_ + 1});
    if (own.data != shard.data) stream.run(op::Copy{shard, own});
    transfer(stream, all_gather_pieces(rank_, ranks_, shard, whole));
  }

  void transfer(Stream& stream, Transfer pieces) override {
    if (pieces.empty()) return;
    enqueue_python(stream, [this, pieces = std::move(pieces)] {
      peers_.attr("transfer")(as_pairs(pieces.sends), as_pairs(pieces.receives));
    });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    std::vector<std::string> messages;
    with_gil([&] {
      for (const nb::handle other : peers_.attr("exchange")(as_python_bytes(message))) {
        messages.push_back(text_of(nb::borrow<nb::bytes>(other)));
      }
    });
    return messages;
  }

  // The other ranks and the launcher learn of the failure when this process exits.
  void abort(int /*exit_status*/) override {}

 private:
  static void with_gil(const std::function<void()>& work) {
    const nb::gil_scoped_acquire locked;
    try {
      work();
    } catch (const nb::python_error& error) {
      // Ctrl-C and the package's own errors pass through unchanged.
      const nb::object own = nb::module_::import_("zrun._reporting").attr("Error");
      if (!error.matches(PyExc_Exception) || error.matches(own)) throw;
      throw SystemError("torch.distributed failed: {}; if another rank has failed, its own message says why",
                        nb::str(error.value()).c_str());
    }
  }

  static void enqueue_python(Stream& stream, std::function<void()> work) {
    stream.call([work = std::move(work)] { with_gil(work); });
  }

  nb::object peers_;
  int rank_;
  int ranks_;
};

}  // namespace

std::unique_ptr<Communicator> make_hosted_communicator(nb::object peers) {
  return std::make_unique<HostedCommunicator>(std::move(peers));
}

}  // namespace zrun::python
