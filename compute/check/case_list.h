#pragma once

#include "compute/check/trial.h"

namespace zrun::check {

constexpr std::array float_types{DType::f32, DType::bf16};

// Collects the cases of one operation.
class CaseList {
 public:
  using Perform = std::function<void(Trial&)>;

  CaseList(std::vector<Case>& cases, std::string operation)
      : cases_(cases), operation_(std::move(operation)) {}

  void add(std::string details, Perform perform, bool large = false) {
    cases_.push_back({operation_, std::move(details), std::move(perform), large});
  }

  void add_in_views(const std::string& details, const Perform& perform) {
    const auto add_one = [&](const char* how, auto method, View view) {
      // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of the moved function.
      add(details + how, [=](Trial& trial) { (trial.*method)(view, perform); });
    };
    add_one(", padded", &Trial::perform_with_all_as, View::padded);
    add_one(", offset", &Trial::perform_with_all_as, View::offset);
    add_one(", one tensor offset", &Trial::perform_with_each_as, View::offset);
    add_one(", one odd stride", &Trial::perform_with_each_as, View::odd_stride);
  }

 private:
  std::vector<Case>& cases_;
  std::string operation_;
};

void add_matmul_cases(CaseList& list, DType type);
void add_epilogue_cases(CaseList& list, DType type);
void add_attention_cases(CaseList& list, DType type);
void add_cached_attention_cases(CaseList& list, DType type);

}  // namespace zrun::check
