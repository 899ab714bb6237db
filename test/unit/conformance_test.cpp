// Every operation against plain loops, and the checks themselves against planted faults.

#include "compute/check/conformance.h"

#include <set>

#include "compute/check/plain_device.h"
#include "compute/check/rates.h"
#include "compute/check/trial.h"
#include "test/support/checks.h"
#include "test/support/tested_device.h"

namespace zrun::test {
namespace {

using check::Bench;
using check::Case;
using check::Outcome;
using check::Results;
using check::Trial;

void check_passed(const Case& which, const Outcome& outcome) {
  CAPTURE(which.operation, which.details, outcome.output, outcome.error, outcome.tolerance);
  CHECK(outcome.passed());
}

// Those that the tested device has time for.
std::vector<Case> affordable_cases() {
  std::vector<Case> cases = check::conformance_cases();
  if (testing_cuda()) std::erase_if(cases, [](const Case& which) { return which.large; });
  return cases;
}

// The back end's other way to multiply and attend.
std::unique_ptr<Device> make_fallback_device() {
  if (!testing_cuda()) return make_cpu_device(2, Bf16Matmul::widened);
  return make_cuda_device({.fast = {.matmul = false, .attention = false}});
}

bool has_fallback(const Case& which) {
  const bool bf16 = which.details.starts_with("bf16");
  if (which.operation == "Matmul") return bf16 || testing_cuda();
  return which.operation == "Attention" && bf16 && testing_cuda();
}

TEST_CASE("every operation agrees with plain loops, and with itself to the bit", "[kernels]") {
  Bench tested(make_tested_device());
  Bench fallback(make_fallback_device());
  Bench plain(check::make_plain_device());
  std::set<std::string> operations;
  for (const Case& which : affordable_cases()) {
    operations.insert(which.operation);
    CAPTURE(which.operation, which.details);
    const Results want = run_case(which, plain);
    const Results got = run_case(which, tested);
    check_passed(which, compare(got, want));
    const auto same_bits = [](const check::Output& one, const check::Output& other) {
      return std::ranges::equal(std::as_bytes(std::span(one.values)), std::as_bytes(std::span(other.values)));
    };
    CHECK(std::ranges::equal(got.outputs, run_case(which, tested).outputs, same_bits));
    if (!has_fallback(which)) continue;
    INFO("on the fallback");
    check_passed(which, compare(run_case(which, fallback), want));
  }
  // Attention's cases include its backward pass.
  CHECK(operations.size() + 1 == std::variant_size_v<Operation>);
}

TEST_CASE("the checks of a run's start pass, with room to spare", "[kernels]") {
  std::vector<Case> cases = check::matmul_cases(DType::bf16);
  for (const auto& more :
       {check::matmul_cases(DType::f32), check::attention_cases(DType::bf16, 12, 2, 128, 0),
        check::attention_cases(DType::bf16, 71, 1, 64, 4096),
        check::attention_cases(DType::f32, 4, 4, 10, 3)}) {
    cases.insert(cases.end(), more.begin(), more.end());
  }
  Bench fast(make_tested_device());
  Bench reference(testing_cuda() ? make_fallback_device() : check::make_plain_device());
  for (const Case& which : cases) {
    Outcome outcome = compare(which, fast, reference);
    // Real hardware rounds a little differently, and a false alarm would cost a run its fast kernels.
    outcome.tolerance *= 0.9;
    check_passed(which, outcome);
  }
}

TEST_CASE("tf32 rounds the inputs of fp32 matmuls", "[kernels]") {
  if (!testing_cuda()) return;
  Bench tested(make_cuda_device({.tf32 = true}));
  Bench plain(check::make_plain_device());
  for (const Case& which : check::matmul_cases(DType::f32, true)) {
    const Outcome outcome = compare(which, tested, plain);
    check_passed(which, outcome);
    CHECK(outcome.error > check::fp32_tolerance.relative);
    CHECK(outcome.error < 2e-3);
  }
}

using Fault = std::function<void(Trial&, const op::Convert&)>;

// Copies a [300, 301] matrix, and then does `fault` on one of two plain devices.
Outcome outcome_of(DType type, const Fault& fault) {
  Bench faulty(check::make_plain_device());
  Bench sound(check::make_plain_device());
  const auto copy = [&](Trial& trial) {
    const op::Convert convert{trial.input("in", {type, 300, 301}), trial.output("out", {type, 300, 301})};
    trial.run(convert);
    if (&trial.bench() == &faulty) fault(trial, convert);
  };
  const Case which{.perform = [&](Trial& trial) { trial.perform_with_all_as(check::View::padded, copy); }};
  return compare(which, faulty, sound);
}

TEST_CASE("a comparison finds and names one wrong element", "[kernels]") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const auto element = [](const Tensor& tensor) { return tensor.block({7, 8}, {300, 301}); };
  const auto found = [&](const Fault& fault) {
    const Outcome outcome = outcome_of(type, fault);
    return outcome.passed() ? "nothing" : outcome.output;
  };
  CHECK(found([](Trial&, const op::Convert&) {}) == "nothing");
  // Far too little to show in the L2 norm.
  const float nudge = type == DType::bf16 ? 0.1F : 2e-4F;
  for (const float added : {nudge, std::numeric_limits<float>::quiet_NaN()}) {
    CHECK(found([&](Trial& trial, const op::Convert& op) {
            trial.run(
                op::Scale{trial.bench().constant(type, 1, 1, added), element(op.out), 1, element(op.out)});
          }) == "out[7, 300]");
  }
  CHECK(found([&](Trial& trial, const op::Convert& op) { trial.run(op::Zero{element(op.in)}); }) ==
        "in (an input, changed)");
  CHECK(found([&](Trial& trial, const op::Convert& op) {
          trial.run(op::Zero{Tensor::vector(op.out.data, type, 302).slice({301, 302})});
        }) == "out (overrun)");
}

TEST_CASE("rates are measured for matmuls, attention and the memory-bound kernels", "[kernels]") {
  const std::unique_ptr<Device> device = make_tested_device();
  const std::vector<check::Rate> rates =
      check::measure_rates(*device, GENERATE(DType::f32, DType::bf16), check::Scale::tiny);
  CHECK(std::ranges::count(rates, check::RateUnit::flops, &check::Rate::unit) == 5);
  CHECK(std::ranges::count(rates, check::RateUnit::bytes, &check::Rate::unit) == 9);
  for (const check::Rate& rate : rates) {
    CAPTURE(rate.name);
    CHECK(rate.per_second > 0);
    CHECK(std::isfinite(rate.per_second));
  }
}

}  // namespace
}  // namespace zrun::test
