#include "cli/probe/evidence.h"

#include <set>

#include "checkpoint/weight_digest.h"
#include "comm/every_rank.h"
#include "core/json.h"
#include "runtime/session/state_transfer.h"

namespace zrun {
namespace {

constexpr int64_t chunk_elements = 256 * kibi;

std::vector<float> decoded(DType type, std::span<const std::byte> bytes, int64_t elements) {
  std::vector<float> values(elements);
  decode_floats(type, bytes, values);
  return values;
}

std::vector<float> read(Stream& stream, const Tensor& vector) {
  std::vector<std::byte> bytes(vector.bytes());
  stream.download(vector, bytes);
  return decoded(vector.type, bytes, vector.elements());
}

// What each rank finds in its own slices.
std::vector<Json> gather(JobControl& job, const std::function<Json()>& find) {
  const std::string own = make_on_every_rank(job, [&] { return find().dump(); });
  std::vector<Json> all;
  for (const std::string& text : job.exchange(own)) all.push_back(Json::parse(text));
  return all;
}

// As they were once they were in `scratch`'s type.
std::vector<float> first_weights(Stream& stream, const RunSetup& setup, int parameter, Range elements,
                                 const Tensor& scratch) {
  if (!setup.source.model) {
    draw_initial_weights(stream, setup.model.parameters.layout.parameters()[parameter], setup.config.seed,
                         elements, scratch);
    return read(stream, scratch);
  }
  std::vector<float> values(elements.size());
  setup.source.model->read(setup.model.parameters.layout.parameters()[parameter].info.name, elements.begin,
                           values);
  std::vector<std::byte> bytes(scratch.bytes());
  encode_floats(scratch.type, values, bytes);
  return decoded(scratch.type, bytes, elements.size());
}

}  // namespace

UpdateEvidence examine_update(const Engine& engine, JobControl& job) {
  const auto find = [&] {
    UpdateEvidence own;
    std::set<int> with_gradient;
    for (const StateSlice& slice : engine.owned_slices()) {
      for_each_chunk({0, slice.elements.size()}, chunk_elements, [&](Range chunk) {
        const std::vector<float> gradient = read(engine.stream(), slice.gradient.slice(chunk));
        if (std::ranges::any_of(gradient, [](float value) { return value != 0; })) {
          with_gradient.insert(slice.parameter);
        }
        own.gradients_finite &= all_finite(gradient);
        own.moments_finite &= all_finite(read(engine.stream(), slice.exp_avg.slice(chunk))) &&
                              all_finite(read(engine.stream(), slice.exp_avg_sq.slice(chunk)));
      });
    }
    return Json::array({own.gradients_finite, own.moments_finite, with_gradient});
  };
  UpdateEvidence evidence;
  std::set<int> with_gradient;
  for (const Json& found : gather(job, find)) {
    evidence.gradients_finite &= found[0].get<bool>();
    evidence.moments_finite &= found[1].get<bool>();
    with_gradient.merge(found[2].get<std::set<int>>());
  }
  evidence.tensors_with_gradient = std::ssize(with_gradient);
  return evidence;
}

WeightChange measure_weight_change(const Engine& engine, const RunSetup& setup, Device& device,
                                   JobControl& job) {
  const auto find = [&] {
    const DeviceMemory scratch = device.allocate(stored_bytes(DType::f32, chunk_elements));
    double largest = 0;
    double sum = 0;
    for (const StateSlice& slice : engine.owned_slices()) {
      const Tensor& weights = field_of(slice, proto::TensorPart::MASTER);
      for_each_chunk({0, slice.elements.size()}, chunk_elements, [&](Range chunk) {
        const std::vector<float> now = read(engine.stream(), weights.slice(chunk));
        const std::vector<float> first =
            first_weights(engine.stream(), setup, slice.parameter, chunk.shifted(slice.elements.begin),
                          Tensor::vector(scratch.get(), weights.type, chunk.size()));
        for (size_t i = 0; i < now.size(); ++i) {
          const double change = std::abs(double{now[i]} - first[i]);
          largest = std::max(largest, change);
          sum += change;
        }
      });
    }
    return std::isfinite(sum) ? Json::array({largest, sum}) : Json();
  };
  WeightChange change;
  for (const Json& found : gather(job, find)) {
    change.finite &= !found.is_null();
    if (found.is_null()) continue;
    change.largest = std::max(change.largest, found[0].get<double>());
    change.mean += found[1].get<double>() / static_cast<double>(engine.sharding().layout->parameter_count());
  }
  return change;
}

}  // namespace zrun
