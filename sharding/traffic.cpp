#include "sharding/traffic.h"

#include <map>

#include "sharding/host_chain.h"

namespace zrun {
namespace {

// Layers are alike, so each size of a trained segment is worked out once. Returns how many units have it.
std::map<int64_t, int64_t> trained_sizes(const Sharding& sharding) {
  std::map<int64_t, int64_t> units;
  for (const Unit& unit : sharding.layout->units()) {
    if (unit.trained_elements() > 0) ++units[unit.trained_elements()];
  }
  return units;
}

HostChain chain_of_size(const Sharding& sharding, int64_t elements) {
  return {sharding.hosts(), elements, sharding.options.device};
}

// The bytes of one rank's shards, summed over a step's gathers.
struct GatheredShards {
  int64_t from_owners = 0;
  int64_t within_host = 0;
};

GatheredShards gathered_shards(const Sharding& sharding, std::span<const int> borrow_order) {
  const auto shard_bytes = [&](int unit, size_t segment) {
    return stored_bytes(sharding.weight_type(unit, segment), sharding.partition(unit, segment).share());
  };
  int64_t trained = 0;
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) {
    trained += shard_bytes(unit, trained_segment);
  }
  if (!sharding.shards_weights()) return {sharding.shards_state() && !sharding.shares_memory() ? trained : 0};

  // A unit that is still in its slot is not gathered again, except for what an update has changed since.
  std::array<int, slot_count> occupants{-1, -1, -1};
  const auto gathered_in_next_round = [&](bool follows_update) {
    std::array<bool, slot_count> is_stale{follows_update, follows_update, follows_update};
    int64_t bytes = 0;
    for (const int unit : borrow_order) {
      const size_t slot = sharding.slot_of(unit);
      const bool is_new = std::exchange(occupants.at(slot), unit) != unit;
      if (std::exchange(is_stale.at(slot), false) || is_new) bytes += shard_bytes(unit, trained_segment);
      for (size_t segment = trained_segment + 1; is_new && segment < sharding.segment_count(unit);
           ++segment) {
        bytes += shard_bytes(unit, segment);
      }
    }
    return bytes;
  };
  gathered_in_next_round(true);  // The step before.
  int64_t all = gathered_in_next_round(true);
  all += (ceil_div(sharding.options.micro_batches, sharding.ranks) - 1) * gathered_in_next_round(false);
  return sharding.keeps_host_copy() ? GatheredShards{trained, all - trained} : GatheredShards{all};
}

// What a rank sends in a ring. A ring leaves each host once, so a host sends as much.
int64_t ring_gradient_bytes(const Sharding& sharding) {
  int64_t elements = 0;
  for (const auto& [size, units] : trained_sizes(sharding)) {
    elements += units * (sharding.shards_state() ? Partition{size, sharding.ranks}.share()
                                                 : 2 * size / sharding.ranks);
  }
  const int64_t rounds =
      sharding.shards_gradients() ? ceil_div(sharding.options.micro_batches, sharding.ranks) : 1;
  return stored_bytes(DType::f32, rounds * elements * (sharding.ranks - 1));
}

// What the ordered reduction sends from the host in one round.
int64_t ordered_bytes_from(const Sharding& sharding, const std::map<int64_t, int64_t>& sizes, int host,
                           HostChain::Terms terms) {
  const Hosts hosts = sharding.hosts();
  const Range positions = hosts.positions(host);
  int64_t senders = 0;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    if (hosts.rank_at(position) < terms.count) ++senders;
  }
  int64_t bytes = 0;
  for (const auto& [size, units] : sizes) {
    bytes += units * (sharding.reduces_in_chain()
                          ? stored_bytes(sharding.options.gradient_type,
                                         chain_of_size(sharding, size).elements_sent(host, terms))
                          : stored_bytes(DType::f32, senders * (sharding.ranks - positions.size()) *
                                                         Partition{size, sharding.ranks}.share()));
  }
  return bytes;
}

void find_busiest_host(const Sharding& sharding, int64_t shard_bytes, StepTraffic& traffic) {
  const Hosts hosts = sharding.hosts();
  const std::map<int64_t, int64_t> sizes = trained_sizes(sharding);
  const int64_t rounds = ceil_div(sharding.options.micro_batches, sharding.ranks);
  const auto in_last_round =
      static_cast<int>(sharding.options.micro_batches - ((rounds - 1) * sharding.ranks));
  for (int host = 0; host < hosts.count() && hosts.count() > 1; ++host) {
    const int64_t on_next_host = hosts.positions((host + 1) % hosts.count()).size();
    Traffic own{traffic.rank.gradient_bytes,
                shard_bytes * (sharding.ranks - (sharding.gathers_across_hosts() ? on_next_host : 1))};
    if (sharding.reduces_in_order()) {
      const auto in_round = [&](int terms, bool accumulate) {
        return ordered_bytes_from(sharding, sizes, host, {terms, accumulate});
      };
      own.gradient_bytes = in_round(in_last_round, rounds > 1);
      if (rounds > 1) {
        own.gradient_bytes +=
            in_round(sharding.ranks, false) + ((rounds - 2) * in_round(sharding.ranks, true));
      }
    }
    const int64_t links = hosts.positions(host).size();
    const Traffic share{own.gradient_bytes / links, own.weight_bytes / links};
    if (own.total_bytes() > traffic.host.total_bytes()) traffic.host = own;
    if (share.total_bytes() > traffic.link.total_bytes()) traffic.link = share;
  }
}

double pipeline_factor(const Sharding& sharding) {
  if (!sharding.reduces_in_chain()) return 1;
  double weighted_sum = 0;
  double all_elements = 0;
  for (const auto& [size, units] : trained_sizes(sharding)) {
    const HostChain chain = chain_of_size(sharding, size);
    const auto elements = static_cast<double>(units * size);
    weighted_sum +=
        elements / static_cast<double>(chain.pieces()) * static_cast<double>(chain.ticks({sharding.ranks}));
    all_elements += elements;
  }
  return weighted_sum / all_elements;
}

}  // namespace

StepTraffic step_traffic(const Sharding& sharding, std::span<const int> borrow_order) {
  const GatheredShards shards = gathered_shards(sharding, borrow_order);
  const int64_t local = sharding.hosts().largest();
  const Traffic of_rank{ring_gradient_bytes(sharding),
                        (shards.from_owners * (sharding.ranks - 1)) +
                            (shards.within_host * sharding.ranks / local * (local - 1))};
  StepTraffic traffic{.rank = of_rank, .pipeline_factor = pipeline_factor(sharding)};
  find_busiest_host(sharding, shards.from_owners, traffic);
  return traffic;
}

int64_t reduction_calls(const Sharding& sharding) {
  if (!sharding.reduces_in_order() || sharding.shares_gradients()) return 0;
  int64_t calls = 0;
  for (const auto& [size, units] : trained_sizes(sharding)) {
    const int64_t windows = ceil_div(Partition{size, sharding.ranks}.share(), sharding.window_elements());
    calls += units * (sharding.reduces_in_chain() ? chain_of_size(sharding, size).most_calls()
                                                  : windows * 2 * (sharding.ranks - 1));
  }
  return calls;
}

std::set<CollectiveCall> collective_calls(const Sharding& sharding) {
  using enum CollectiveCall::Kind;
  std::set<CollectiveCall> calls;
  const auto add = [&](CollectiveCall::Kind kind, DType type, int64_t elements) {
    if (elements > 0) calls.insert({kind, stored_bytes(type, elements)});
  };
  add(all_reduce, DType::f32, sharding.statistics_elements());
  add(all_reduce, DType::f32, sharding.loss_elements());
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) {
    if (!sharding.shards_state()) {
      add(all_reduce, DType::f32, sharding.partition(unit).elements);
      continue;
    }
    for (size_t segment = 0; segment < sharding.segment_count(unit); ++segment) {
      if (!sharding.gathers(segment)) continue;
      add(all_gather, sharding.weight_type(unit, segment), sharding.partition(unit, segment).share());
      if (!sharding.keeps_host_copy()) continue;
      add(gather_within_host, sharding.weight_type(unit, segment),
          sharding.partition(unit, segment).elements);
    }
    const int64_t share = sharding.partition(unit).share();
    if (sharding.reduces_in_chain()) {
      add(host_chain, DType::f32, sharding.partition(unit).elements);
    } else if (sharding.reduces_in_order()) {
      add(all_to_all, DType::f32, std::min(share, sharding.window_elements()));
      add(all_to_all, DType::f32, share % sharding.window_elements());
    } else {
      add(reduce_scatter, DType::f32, share);
    }
  }
  return calls;
}

}  // namespace zrun
