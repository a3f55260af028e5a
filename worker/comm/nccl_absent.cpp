#include "common/error.h"
#include "worker/comm/backend.h"

namespace ddplaunch {

C10dGroup connect_nccl(const Rendezvous& /*rendezvous*/, const GroupMembers& /*members*/,
                       const std::string& /*name*/, c10::Device /*device*/,
                       const C10dGroup& /*parent*/) {
  throw Error(kExitUsage,
              "this ddplaunch was built with a LibTorch that has no NCCL. Build it with "
              "scripts/install --cuda, or run with --backend gloo.");
}

std::string nccl_version() { return {}; }

}  // namespace ddplaunch
