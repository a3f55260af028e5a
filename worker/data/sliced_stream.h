#pragma once

#include <ddplaunch/detail/batch_stream.h>
#include <ddplaunch/options.h>

#include <cstdint>
#include <memory>

#include "worker/comm/group.h"
#include "worker/data/sample_order.h"
#include "worker/data/upload.h"
#include "worker/metrics/meters.h"

namespace ddplaunch {

// Where a loader goes on. It counts samples, so it holds at any world size and batch size.
struct StreamPosition {
  std::int64_t epoch = 0;
  std::int64_t passes_done = 0;  // In that epoch, which can have several inside epochs().
  std::int64_t samples_done = 0;
};

// What every BatchStream is.
class ResumableStream : public detail::BatchStream {
 public:
  virtual const Batching& batching() const = 0;
  // Past the batch that is in use. Once a pass is over, that is the start of the next epoch.
  virtual StreamPosition position() const = 0;
  virtual void resume_at(const StreamPosition& position,
                         std::optional<std::uint64_t> shuffle_seed) = 0;
};

// Collective. This rank's slices of `source`. Throws a usage Error for options that cannot work.
std::unique_ptr<detail::BatchStream> open_sliced_stream(Group& group, UploadLane& lane,
                                                        Meters& meters,
                                                        const detail::BatchSource& source,
                                                        const LoaderOptions& options,
                                                        std::uint64_t default_seed);

}  // namespace ddplaunch
