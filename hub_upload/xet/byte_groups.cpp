#include "hub_upload/xet/xorb.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hub_upload/xet/byte_groups.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace zrun::xet::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void deal_bytes(const uint8_t* bytes, size_t size, std::array<uint8_t*, 4> groups) {
  constexpr hn::ScalableTag<uint8_t> tag;
  const size_t step = 4 * hn::Lanes(tag);
  size_t offset = 0;
  for (; offset + step <= size; offset += step) {
    hn::Vec<decltype(tag)> first, second, third, fourth;
    hn::LoadInterleaved4(tag, bytes + offset, first, second, third, fourth);
    hn::StoreU(first, tag, groups[0] + offset / 4);
    hn::StoreU(second, tag, groups[1] + offset / 4);
    hn::StoreU(third, tag, groups[2] + offset / 4);
    hn::StoreU(fourth, tag, groups[3] + offset / 4);
  }
  for (; offset < size; ++offset) groups[offset % 4][offset / 4] = bytes[offset];
}

}  // namespace
}  // namespace zrun::xet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::xet {

HWY_EXPORT(deal_bytes);

ByteGroups group_bytes(std::span<const std::byte> bytes, std::span<std::byte> room) {
  ByteGroups groups;
  std::array<uint8_t*, 4> starts{};
  for (size_t i = 0; i < groups.size(); ++i) {
    groups[i] = room.first((bytes.size() + 3 - i) / 4);
    starts[i] = reinterpret_cast<uint8_t*>(room.data());
    room = room.subspan(groups[i].size());
  }
  HWY_DYNAMIC_DISPATCH(deal_bytes)(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), starts);
  return groups;
}

}  // namespace zrun::xet
#endif
