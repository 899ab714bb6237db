// Included once for each instruction set, hence Highway's toggling guard.
#if defined(ZRUN_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ZRUN_SIMD_INL_H
#undef ZRUN_SIMD_INL_H
#else
#define ZRUN_SIMD_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "compute/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace zrun::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr Floats floats;
inline constexpr auto vector_size = static_cast<int64_t>(hn::MaxLanes(floats));

// The elements of a row that one vector covers. Loads give zero in the lanes past `count`.
struct Lanes {
  int64_t first;
  int64_t count;
};

template <class Body>
HWY_INLINE void for_each_vector(Range columns, const Body& body) {
  int64_t first = columns.begin;
  for (; first + vector_size <= columns.end; first += vector_size) body(Lanes{first, vector_size});
  if (first < columns.end) body(Lanes{first, columns.end - first});
}

template <class Body>
HWY_INLINE void for_each_vector(int64_t columns, const Body& body) {
  for_each_vector(Range{0, columns}, body);
}

// A row of fp32 or bf16, seen as fp32. The branch on its type is the same for a whole loop, so it costs next
// to nothing, and one kernel serves every mix of types.
class Row {
 public:
  HWY_INLINE explicit Row(const Tensor& tensor, int64_t index = 0)
      : data_(tensor.row<std::byte>(index)), narrow_(tensor.type == DType::bf16) {}

  HWY_INLINE Vector load(Lanes at) const {
    if (!narrow_) return load_as(floats, at);
    return hn::PromoteTo(floats, hn::BitCast(Narrow(), load_as(NarrowBits(), at)));
  }

  HWY_INLINE Vector load_or_zero(bool wanted, Lanes at) const { return wanted ? load(at) : hn::Zero(floats); }

  HWY_INLINE void store(Vector value, Lanes at) const {
    if (narrow_) {
      store_as(NarrowBits(), hn::BitCast(NarrowBits(), hn::DemoteTo(Narrow(), value)), at);
    } else {
      store_as(floats, value, at);
    }
  }

 private:
  using Narrow = hn::Rebind<hwy::bfloat16_t, Floats>;
  using NarrowBits = hn::Rebind<uint16_t, Floats>;

  template <class Tag>
  HWY_INLINE hn::Vec<Tag> load_as(Tag tag, Lanes at) const {
    const auto* from = reinterpret_cast<const hn::TFromD<Tag>*>(data_) + at.first;
    return at.count == vector_size ? hn::LoadU(tag, from) : hn::LoadN(tag, from, at.count);
  }

  template <class Tag>
  HWY_INLINE void store_as(Tag tag, hn::Vec<Tag> value, Lanes at) const {
    auto* to = reinterpret_cast<hn::TFromD<Tag>*>(data_) + at.first;
    if (at.count == vector_size) {
      hn::StoreU(value, tag, to);
    } else {
      hn::StoreN(value, tag, to, at.count);
    }
  }

  std::byte* data_;
  bool narrow_;
};

HWY_INLINE Vector splat(float value) { return hn::Set(floats, value); }

HWY_INLINE Vector fill_unused(Vector value, Lanes at, Vector filler) {
  return at.count == vector_size ? value : hn::IfThenElse(hn::FirstN(floats, at.count), value, filler);
}

// Highway's Exp turns NaN into zero, which would hide a diverged run, and is undefined once it overflows.
HWY_INLINE Vector exponential(Vector x) {
  constexpr float largest = 88.0F;
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(floats, hn::Min(x, splat(largest))));
}

HWY_INLINE float dot(Row a, Row b, int64_t count) {
  Vector sum = hn::Zero(floats);
  for_each_vector(count, [&](Lanes at) HWY_ATTR { sum = hn::MulAdd(a.load(at), b.load(at), sum); });
  return hn::ReduceSum(floats, sum);
}

HWY_INLINE float largest_of(Row row, Range columns, float at_least) {
  Vector largest = splat(at_least);
  for_each_vector(columns, [&](Lanes at) HWY_ATTR {
    largest = hn::Max(largest, fill_unused(row.load(at), at, largest));
  });
  return hn::ReduceMax(floats, largest);
}

// Replaces x with exp(x - shift), and returns the sum of the results.
HWY_INLINE float exponentiate(Row row, Range columns, float shift) {
  Vector sum = hn::Zero(floats);
  for_each_vector(columns, [&](Lanes at) HWY_ATTR {
    const Vector value = exponential(row.load(at) - splat(shift));
    row.store(value, at);
    sum += fill_unused(value, at, hn::Zero(floats));
  });
  return hn::ReduceSum(floats, sum);
}

HWY_INLINE void scale_row(Row in, float factor, Row out, int64_t count) {
  for_each_vector(count, [&](Lanes at) HWY_ATTR { out.store(in.load(at) * splat(factor), at); });
}

HWY_INLINE void add_to_row(Row addend, Row sum, Range columns) {
  for_each_vector(columns, [&](Lanes at) HWY_ATTR { sum.store(sum.load(at) + addend.load(at), at); });
}

}  // namespace zrun::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
