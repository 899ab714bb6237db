#pragma once

#include <optional>

#include "compute/check/conformance.h"

namespace zrun::check {

constexpr Tolerance exact{};
constexpr Tolerance fp32_tolerance{1e-5, 4};
// Two roundings of nearly one fp32 value differ by at most one step, which is at most 2^-7.
constexpr Tolerance bf16_tolerance{8e-3, 0.01};

constexpr Tolerance tolerance_of(DType type) { return type == DType::bf16 ? bf16_tolerance : fp32_tolerance; }

// How a tensor lies in its allocation. The bytes around it must not change.
enum class View {
  whole,
  padded,      // With gaps between the rows, which all start on 16 bytes.
  odd_stride,  // Only the first row starts on 16 bytes.
  offset,      // Contiguous, from the second element.
};

struct Form {
  DType type = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
};

// One case on one device. It makes the case's tensors, and so knows which of their bytes may change.
class Trial {
 public:
  explicit Trial(Bench& bench) : bench_(bench) {}

  Bench& bench() { return bench_; }
  void run(const Operation& operation) { bench_.run(operation); }

  // Without `values` these are random.
  Tensor input(std::string_view name, Form form, std::span<const float> values = {});
  Tensor updated(std::string_view name, Form form, std::optional<Tolerance> tolerance = {},
                 std::span<const float> values = {});
  Tensor indices(std::string_view name, const std::vector<int32_t>& values);
  // Starts as NaN.
  Tensor output(std::string_view name, Form form, std::optional<Tolerance> tolerance = {});
  Tensor output_indices(std::string_view name, int64_t count);
  // Its final contents are not checked. Without `values` it starts as NaN.
  Tensor workspace(std::string_view name, Form form, std::span<const float> values = {});

  void perform_with_all_as(View view, const std::function<void(Trial&)>& perform);
  // Runs once for each tensor, which exposes a kernel that checks the alignment of only some tensors.
  void perform_with_each_as(View view, const std::function<void(Trial&)>& perform);

  Results results();

 private:
  enum class Role { input, output, workspace };

  struct Record {
    std::string name;
    Role role;
    Tolerance tolerance;
    Tensor allocation;
    Tensor view;
    std::vector<std::byte> before;  // The whole allocation.
  };

  Tensor make(std::string_view name, Form form, Role role, Tolerance tolerance,
              std::span<const float> values);
  Tensor place(std::string_view name, Form form, Role role, Tolerance tolerance,
               std::span<const std::byte> bytes);

  Bench& bench_;
  std::vector<Record> records_;
  View view_ = View::whole;
  std::optional<size_t> only_record_;  // If set, the others are whole.
};

}  // namespace zrun::check
