#pragma once

#include <array>
#include <cstdint>

#include "worker/comm/process_group.h"

namespace ddplaunch {

// Names this rank's groups. A group along some axes has the ranks whose other coordinates are this
// rank's. Until a trainer asks for a mesh, all ranks are on the shard axis.
class DeviceMesh {
 public:
  // A set of axes is the sum of these.
  enum Axis : std::uint8_t { kReplicate = 1, kShard = 2, kTensor = 4 };
  static constexpr int kData = kReplicate + kShard;
  static constexpr int kAll = kData + kTensor;

  explicit DeviceMesh(const ProcessGroup& world) {
    for (const int axes : {int{kShard}, kData, kAll}) groups_.at(axes) = &world;
  }

  const ProcessGroup& world() const { return at(kAll); }
  // The ranks that divide a batch, and those that divide ZeRO's state and FSDP's weights.
  const ProcessGroup& data() const { return at(kData); }
  const ProcessGroup& shard() const { return at(kShard); }
  // Both are null if this rank is alone along those axes.
  const ProcessGroup* tensor() const { return along(kTensor); }
  const ProcessGroup* along(int axes) const {
    const ProcessGroup* group = groups_.at(axes);
    return group != nullptr && group->size() > 1 ? group : nullptr;
  }
  // After World::init_mesh, each single axis has a group, which may have one rank.
  const ProcessGroup& at(int axes) const { return *groups_.at(axes); }

 private:
  friend class World;

  std::array<const ProcessGroup*, kAll + 1> groups_{};
};

}  // namespace ddplaunch
