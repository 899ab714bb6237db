#pragma once

#include "runtime/config/config.h"
#include "runtime/session/hardware/hardware.h"
#include "runtime/session/inputs/base_model.h"
#include "runtime/session/session.h"

namespace zrun {

// What one rank allocates. A CPU is its own host, so there everything counts as the device's.
struct Footprint {
  MemoryPlan arena;
  int64_t save_copy_bytes = 0;
  DeviceKind device = DeviceKind::cpu;
  int64_t nccl_bytes = 0;  // An estimate of what NCCL takes on the GPU. It is no part of device_bytes().

  int64_t host_only_bytes() const { return arena.total_pinned_bytes() + save_copy_bytes; }
  int64_t device_bytes() const {
    return arena.total_bytes() + (device == DeviceKind::cpu ? host_only_bytes() : 0);
  }
  int64_t host_bytes() const { return device == DeviceKind::cpu ? device_bytes() : host_only_bytes(); }
  bool operator==(const Footprint&) const = default;
};

// Everything that decides a run's memory use, which does not depend on the data.
struct RunShape {
  const BaseModel* model = nullptr;
  Config config;
  int ranks = 1;
  DeviceKind device = DeviceKind::cpu;
  Hosts hosts;

  int64_t micro_batches() const {
    return ceil_div(config.samples_in_step(ranks), config.batch.micro_batch_size);
  }
  int64_t rounds() const { return ceil_div(micro_batches(), ranks); }
  ReplicaOptions replica_options() const;
  HardwareOptions hardware_options() const;
  Sharding sharding(int rank = 0) const {
    return {&model->parameters.layout, replica_options().engine, rank, ranks};
  }
  // No rank needs more than rank 0.
  Footprint footprint(int rank = 0) const;
};

}  // namespace zrun
