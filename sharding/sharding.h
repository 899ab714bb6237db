#pragma once

#include <array>
#include <optional>

#include "comm/hosts.h"
#include "compute/arena.h"
#include "sharding/layout.h"

namespace zrun {

enum class Reduction { ordered, native };

struct EngineOptions {
  int stage = 2;
  Reduction reduction = Reduction::ordered;
  DType weight_type = DType::f32;
  DType state_type = DType::f32;
  int64_t micro_batches = 1;  // The most micro-batches in one step, over all ranks.
  DeviceKind device = DeviceKind::cpu;
  DType gradient_type = DType::f32;  // Of the accumulated gradient. A micro-batch's own gradient is fp32.
  bool offloads_state = false;
  DType frozen_type = DType::f32;  // Of frozen parameters that name no type of their own.
  uint64_t seed = 0;               // For the stochastic rounding in AdamW.
  bool offloads_frozen = false;    // Frozen weights stay in host memory until they are borrowed.
  // The ordered reduction adds the ranks' gradients in the order of their positions on these hosts. If the
  // hosts share memory, a borrower may write into the weights only what all ranks write there.
  Hosts hosts;
  bool hybrid_sharding = false;  // Stage 3 keeps a second copy of the weights, sharded within each host.
  // One operation writes each element of a layer's gradient, and adds its finished result if asked to.
  bool writes_layer_gradients_once = false;
  bool overlaps_update = false;  // Offloaded state is updated beside the next forward pass.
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

  Hosts hosts() const { return options.hosts.with_ranks(ranks); }
  // An all-to-all has less latency, so it serves while it sends no more than one gradient from any host.
  bool reduces_in_chain() const {
    const int64_t local = hosts().largest();
    return reduces_in_order() && local * (ranks - local) > ranks;
  }
  // Which of a round's micro-batches this rank computes.
  int position() const { return reduces_in_chain() ? hosts().position_of(rank) : rank; }
  bool gathers_across_hosts() const { return options.device == DeviceKind::cpu && hosts().count() > 1; }
  bool keeps_host_copy() const { return options.hybrid_sharding && shards_weights() && hosts().count() > 1; }

  bool shares_memory() const {
    return options.device == DeviceKind::cpu && ranks > 1 && hosts().share_memory();
  }
  bool shares_gradients() const { return shares_memory() && reduces_in_order(); }
  bool shares_weights(size_t segment) const {
    return shares_memory() && gathers(segment) && !uses_slot(segment);
  }
  // On a single rank, adding to the sum in place gives the bits of the ordered reduction without its pass
  // over memory.
  bool accumulates_in_place(int unit) const {
    return ranks == 1 && shards_gradients() && !rounds_gradients() && options.writes_layer_gradients_once &&
           layout->units()[unit].kind == UnitKind::layer;
  }

  int state_vectors() const { return has_master() ? 3 : 2; }
  bool rounds_gradients() const { return options.gradient_type != DType::f32; }

  // The ordered reduction exchanges one window of each shard at a time. That bounds the receive buffer, and
  // keeps the pieces in a CPU's cache until they are added. A GPU needs larger windows to hide launch
  // latency.
  int64_t window_elements() const {
    const int64_t all_windows = options.device == DeviceKind::cpu ? 2 * mebi : 16 * mebi;
    constexpr int64_t smallest_message = 16 * kibi;
    return std::max(round_up(all_windows / ranks, grain_elements), smallest_message);
  }

  // What a step all-reduces at its end: each grain's sum of squares, their total, and the losses.
  int64_t loss_elements() const { return round_up(options.micro_batches, ranks); }
  int64_t statistics_elements() const { return layout->grains() + 1 + loss_elements(); }

  // Separate slots let collectives overlap compute. A single rank with bf16 gradients is short of memory and
  // has no collective to hide, so it uses one slot.
  size_t slot_of(int unit) const {
    const Unit& found = layout->units()[unit];
    return ranks == 1 && rounds_gradients() && found.kind != UnitKind::tied ? 0 : found.slot;
  }

  size_t segment_count(int unit) const { return layout->units()[unit].segments.size(); }
  DType weight_type(int unit, size_t segment) const {
    const ParameterStorage& storage = layout->units()[unit].segments[segment].storage;
    return storage.type.value_or(storage.frozen ? options.frozen_type : options.weight_type);
  }
  bool is_offloaded(size_t segment) const { return options.offloads_frozen && segment != trained_segment; }
  // Whether the whole segment is on the device only while it is in a slot.
  bool uses_slot(size_t segment) const { return shards_weights() || is_offloaded(segment); }
  // Whether the ranks assemble the segment from their shards. Below stage 3, each rank loads all of an
  // offloaded one, so that borrowing it needs no collective.
  bool gathers(size_t segment) const { return is_offloaded(segment) ? shards_weights() : shards_state(); }
  Partition partition(int unit, size_t segment = trained_segment) const {
    return {layout->units()[unit].segments[segment].elements(), ranks};
  }

  // The elements that this rank counts in the gradient norm and writes to a checkpoint.
  Range owned(int unit, size_t segment = trained_segment) const {
    return partition(unit, segment).owned(rank);
  }
  // The elements that this rank loads and, if they are trained, updates. In stage 0 that is all of them.
  Range held(int unit, size_t segment = trained_segment) const {
    const Partition cut = partition(unit, segment);
    return gathers(segment) ? cut.owned(rank) : Range{0, cut.elements};
  }
};

}  // namespace zrun
