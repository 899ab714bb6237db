#pragma once

#include <vector>

#include "core/random.h"

namespace zrun {

// A hash table in one array, for look-ups that are made for every byte of a corpus. No key has all bits set.
template <class Value>
class IntegerMap {
 public:
  void set(uint64_t key, Value value) {
    if (2 * ++insertions_ > slots_.size()) grow();
    slots_[position(key)] = {key, value};
  }

  const Value* find(uint64_t key) const {
    const Slot& slot = slots_[position(key)];
    return slot.key == key ? &slot.value : nullptr;
  }

 private:
  static constexpr uint64_t vacant = ~uint64_t{0};
  struct Slot {
    uint64_t key = vacant;
    Value value{};
  };

  size_t position(uint64_t key) const {
    const size_t mask = slots_.size() - 1;
    size_t index = mix64(key) & mask;
    while (slots_[index].key != key && slots_[index].key != vacant) index = (index + 1) & mask;
    return index;
  }

  void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    for (const Slot& slot : old) {
      if (slot.key != vacant) slots_[position(slot.key)] = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(2);
  size_t insertions_ = 0;
};

constexpr uint64_t pair_key(int32_t left, int32_t right) {
  return (static_cast<uint64_t>(left) << 32) | static_cast<uint32_t>(right);
}

}  // namespace zrun
