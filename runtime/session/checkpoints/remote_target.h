#pragma once

#include "core/file_system.h"

namespace zrun {

// A place off this machine that finished checkpoints are copied to, in the background. Only rank 0 has any.
class RemoteTarget {
 public:
  virtual ~RemoteTarget() = default;

  // Returns at once. An earlier checkpoint that is still waiting for its turn is skipped.
  virtual void offer(const Path& checkpoint) = 0;

  // Rolling checkpoints are frequent, so they suit only a target that they cannot fill.
  virtual bool takes_rolling() const = 0;

  // Whether the checkpoint is being copied or is waiting, and so must not be deleted. Any thread may ask.
  virtual bool needs(const Path& checkpoint) const = 0;
};

}  // namespace zrun
