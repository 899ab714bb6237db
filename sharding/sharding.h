#pragma once

#include <array>
#include <optional>

#include "compute/arena.h"
#include "sharding/layout.h"

namespace zrun {

enum class Reduction { ordered, native };

struct EngineOptions {
  int stage = 2;
  Reduction reduction = Reduction::ordered;
  DType weight_type = DType::f32;
  DType state_type = DType::f32;
  int64_t micro_batches = 1;  // The most in one step, over all ranks.
  DeviceKind device = DeviceKind::cpu;
  DType gradient_type = DType::f32;  // Of the sum of the micro-batches. Each one's own gradient is fp32.
  bool offloads_state = false;
  // Weights that are only lent out, in as many units as the trained ones: those of a model under its adapter.
  const ModelLayout* base = nullptr;
  DType base_type = DType::f32;
  uint64_t seed = 0;  // For the rounding in AdamW.
};

// What one rank keeps of a model. The stage is read here and nowhere else.
struct Sharding {
  const ModelLayout* layout = nullptr;
  EngineOptions options;
  int rank = 0;
  int ranks = 1;

  bool shards_state() const { return options.stage >= 1; }
  bool shards_gradients() const { return options.stage >= 2; }
  bool shards_weights() const { return options.stage >= 3; }
  bool reduces_in_order() const { return shards_gradients() && options.reduction == Reduction::ordered; }
  bool has_master() const { return options.state_type == DType::f32 && options.weight_type != DType::f32; }

  int state_vectors() const { return has_master() ? 3 : 2; }
  bool rounds_gradients() const { return options.gradient_type != DType::f32; }

  // The ordered reduction exchanges a window of each share at a time. That bounds the receive buffer, and the
  // pieces are still in a CPU's cache when they are added. A GPU needs larger ones to hide each launch's
  // delay.
  int64_t window_elements() const {
    const int64_t all_windows = options.device == DeviceKind::cpu ? 2 * mebi : 16 * mebi;
    constexpr int64_t smallest_message = 16 * kibi;
    return std::max(round_up(all_windows / ranks, grain_elements), smallest_message);
  }

  // What a step all-reduces at its end: each grain's sum of squares, their total, and the losses.
  int64_t loss_elements() const { return round_up(options.micro_batches, ranks); }
  int64_t statistics_elements() const { return layout->grains() + 1 + loss_elements(); }

  // The base is cut and gathered like trained weights, and has nothing else.
  std::optional<Sharding> of_base() const {
    if (options.base == nullptr) return std::nullopt;
    return Sharding{options.base, {.stage = options.stage, .weight_type = options.base_type}, rank, ranks};
  }

  // Slots let collectives overlap compute. A lone rank that is short of memory does without.
  size_t slot_of(int unit) const {
    const Unit& own = layout->units()[unit];
    return ranks == 1 && rounds_gradients() && own.kind != UnitKind::tied ? 0 : own.slot;
  }

  Partition partition(int unit) const { return {layout->units()[unit].elements, ranks}; }

  // The elements that this rank answers for, in the norm and in a checkpoint.
  Range owned(int unit) const { return partition(unit).owned(rank); }
  // The elements that this rank updates.
  Range held(int unit) const { return shards_state() ? owned(unit) : Range{0, partition(unit).elements}; }

  // One buffer for each unit: all of it, or this rank's share.
  std::vector<Tensor> take_units(Arena& arena, MemoryUse use, DType type, bool sharded) const {
    std::vector<Tensor> buffers(layout->unit_count());
    for (int unit = 0; unit < layout->unit_count(); ++unit) {
      buffers[unit] =
          arena.take(use, type, sharded ? partition(unit).share() : partition(unit).padded_elements());
    }
    return buffers;
  }

  std::array<Tensor, slot_count> take_slots(Arena& arena, DType type) const {
    std::array<int64_t, slot_count> sizes{};
    for (int unit = 0; unit < layout->unit_count(); ++unit) {
      int64_t& size = sizes.at(slot_of(unit));
      size = std::max(size, partition(unit).padded_elements());
    }
    std::array<Tensor, slot_count> slots;
    for (size_t i = 0; i < slot_count; ++i) slots.at(i) = arena.take(MemoryUse::buffers, type, sizes.at(i));
    return slots;
  }
};

}  // namespace zrun
