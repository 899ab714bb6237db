#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "comm/mpi_communicator.h"
#include "comm/rendezvous.h"
#include "core/file_system.h"
#include "python/bindings.h"
#include "runtime/api/state.h"

namespace zrun::python {
namespace {

using Array = nb::ndarray<nb::c_contig>;
using Arrays = std::vector<std::optional<Array>>;
using Units = std::vector<std::vector<std::pair<std::string, Shape>>>;

constexpr nb::dlpack::dtype bf16_type{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};

// Python's objects end at no certain time, and with its lock held, so these two are closed by a call.
template <class Held>
struct Closable {
  Held& operator*() const {
    if (!held) throw InputError("this optimizer is closed, or a newer one has taken over its parameters");
    return *held;
  }
  Held* operator->() const { return &**this; }

  // Never destroys it, which might wait for other ranks.
  void abandon() {
    static auto& abandoned = *new std::vector<std::shared_ptr<Held>>;
    abandoned.push_back(std::move(held));
  }

  std::shared_ptr<Held> held;
};

using BoundJob = Closable<Job>;

struct BoundOptimizer {
  BoundJob job;
  Closable<Optimizer> optimizer;
};

BoundJob join(const nb::object& peers) {
  std::unique_ptr<Communicator> hosted = peers.is_none() ? nullptr : make_hosted_communicator(peers);
  const nb::gil_scoped_release unlocked;
  return {std::make_shared<Job>(
      std::make_unique<detail::JobState>(JobOptions().timeout, log_message, std::move(hosted)))};
}

nb::list exchange_bytes(const BoundJob& job, const nb::bytes& message) {
  const std::string own = text_of(message);
  std::vector<std::string> messages;
  {
    const nb::gil_scoped_release unlocked;
    messages = job->exchange(own);
  }
  nb::list all;
  for (const std::string& other : messages) all.append(as_python_bytes(other));
  return all;
}

BoundOptimizer start(const BoundJob& job, const Units& units, int stage, Precision weights,
                     StatePrecision state, std::optional<int> gpu, int threads, bool offload_state) {
  std::vector<UnitShapes> shapes;
  for (const auto& unit : units) {
    UnitShapes& members = shapes.emplace_back();
    for (const auto& [name, shape] : unit) members.push_back({name, shape});
  }
  const OptimizerOptions options{.stage = stage,
                                 .weights = weights,
                                 .state = state,
                                 .device = gpu ? DeviceChoice::cuda : DeviceChoice::cpu,
                                 .gpu = gpu,
                                 .threads = threads,
                                 .offload_state = offload_state};
  return {job, {std::make_shared<Optimizer>(*job, shapes, options)}};
}

int32_t dlpack_device(const Optimizer& optimizer) {
  return optimizer.gpu() ? nb::device::cuda::value : nb::device::cpu::value;
}

Values values_in(const Array& array, const Optimizer& optimizer) {
  const bool is_bf16 = array.dtype() == bf16_type;
  if ((!is_bf16 && array.dtype() != nb::dtype<float>()) || array.device_type() != dlpack_device(optimizer) ||
      array.device_id() != optimizer.gpu().value_or(0)) {
    throw InputError("a tensor is not fp32 or bf16 on the optimizer's device");
  }
  return {array.data(), static_cast<int64_t>(array.size()), is_bf16 ? Precision::bf16 : Precision::fp32};
}

std::vector<Values> values_in(const Arrays& arrays, const Optimizer& optimizer) {
  std::vector<Values> values;
  values.reserve(arrays.size());
  for (const std::optional<Array>& array : arrays) {
    values.push_back(array ? values_in(*array, optimizer) : Values{});
  }
  return values;
}

// Each keeps the memory alive, because PyTorch may hold it for longer than the optimizer lives.
std::vector<nb::ndarray<>> lend_weights(const BoundOptimizer& self, int unit) {
  Optimizer& optimizer = *self.optimizer;
  std::vector<Values> weights;
  {
    const nb::gil_scoped_release unlocked;
    weights = optimizer.weights(unit);
  }
  const nb::capsule owner(
      std::make_unique<Arena>(optimizer.state().session->arena()).release(),
      [](void* share) noexcept { const std::unique_ptr<Arena> ending(static_cast<Arena*>(share)); });
  std::vector<nb::ndarray<>> arrays;
  arrays.reserve(weights.size());
  for (const Values& values : weights) {
    const auto count = static_cast<size_t>(values.count);
    arrays.emplace_back(const_cast<void*>(values.data), 1, &count, owner, nullptr,
                        values.type == Precision::bf16 ? bf16_type : nb::dtype<float>(),
                        dlpack_device(optimizer), optimizer.gpu().value_or(0));
  }
  return arrays;
}

bool take_step(const BoundOptimizer& self, const std::vector<std::array<double, 5>>& by_tensor,
               double norm_limit) {
  std::vector<AdamW> settings;
  settings.reserve(by_tensor.size());
  for (const auto& [rate, beta1, beta2, epsilon, decay] : by_tensor) {
    settings.push_back({rate, beta1, beta2, epsilon, decay});
  }
  return !self.optimizer->step(settings, norm_limit).skipped;
}

Path save_with(const BoundOptimizer& self, const Path& folder, const nb::dict& files, int keep) {
  SaveOptions options{.keep = keep};
  for (const auto [name, contents] : files) {
    options.files[nb::cast<std::string>(name)] = text_of(nb::cast<nb::bytes>(contents));
  }
  const nb::gil_scoped_release unlocked;
  return self.optimizer->save(folder, options);
}

nb::object load_from(const BoundOptimizer& self, const Path& path, bool newest) {
  std::optional<CheckpointFiles> files;
  {
    const nb::gil_scoped_release unlocked;
    files = newest ? self.optimizer->resume(path) : self.optimizer->load(path);
  }
  if (!files) return nb::none();
  nb::dict found;
  for (const auto& [name, contents] : *files) found[as_python_text(name)] = as_python_bytes(contents);
  return found;
}

void bind_job(nb::module_& module) {
  module.def("placement", [] {
    const Placement place = find_placement(process_environment);
    return nb::make_tuple(place.launcher, place.ranks, place.offers_mpi && !why_mpi_is_unavailable());
  });
  nb::class_<BoundJob>(module, "Job")
      .def_static("join", join, nb::arg("peers").none())
      .def_prop_ro("rank", [](const BoundJob& job) { return job->rank(); })
      .def_prop_ro("ranks", [](const BoundJob& job) { return job->ranks(); })
      .def("exchange", exchange_bytes)
      .def("abandon", &BoundJob::abandon)
      .def(
          "abort", [](const BoundJob& job) { job->abort(); }, Unlocked())
      .def("close", [](BoundJob& job) { job = {}; }, Unlocked());
}

}  // namespace

void bind_optimizer(nb::module_& module) {
  using Self = const BoundOptimizer&;
  bind_job(module);
  nb::enum_<Precision>(module, "Precision").value("fp32", Precision::fp32).value("bf16", Precision::bf16);
  nb::enum_<StatePrecision>(module, "StatePrecision")
      .value("fp32", StatePrecision::fp32)
      .value("bf16", StatePrecision::bf16)
      .value("int8", StatePrecision::int8);
  const auto use_stream = [](Self self, uintptr_t stream) {
    self.optimizer->use_stream(std::bit_cast<void*>(stream));
  };
  const auto set_weights = [](Self self, int unit, const Arrays& arrays) {
    self.optimizer->set_weights(unit, values_in(arrays, *self.optimizer));
  };
  const auto add_gradients = [](Self self, int unit, const Arrays& arrays, float scale, bool more_follow) {
    self.optimizer->add_gradients(unit, values_in(arrays, *self.optimizer), {scale, more_follow});
  };
  const auto close = [](BoundOptimizer& self) {
    self.optimizer = {};
    self.job = {};
  };
  nb::class_<BoundOptimizer>(module, "Optimizer")
      .def_static("start", start, Unlocked(), nb::arg("job"), nb::arg("units"), nb::arg("stage"),
                  nb::arg("weights"), nb::arg("state"), nb::arg("gpu").none(), nb::arg("threads"),
                  nb::arg("offload_state"))
      .def_prop_ro("steps", [](Self self) { return self.optimizer->steps(); })
      .def("use_stream", use_stream)
      .def("set_weights", set_weights, Unlocked())
      .def("weights", lend_weights)
      .def("add_gradients", add_gradients, Unlocked())
      .def(
          "gradient_norm", [](Self self) { return self.optimizer->gradient_norm(); }, Unlocked())
      .def(
          "discard_gradients", [](Self self) { self.optimizer->discard_gradients(); }, Unlocked())
      .def("step", take_step, Unlocked())
      .def("save", save_with)
      .def("load", load_from)
      .def("note_edit", [](Self self) { self.optimizer->state().checkpoints->mark_unsaved(); })
      .def("set_run_settings",
           [](Self self, Settings settings) {
             self.optimizer->state().checkpoints->settings = std::move(settings);
           })
      .def("abandon", [](BoundOptimizer& self) { self.optimizer.abandon(); })
      .def("close", close, Unlocked());
}

}  // namespace zrun::python
