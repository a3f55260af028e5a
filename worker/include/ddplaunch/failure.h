#pragma once

#include <ddplaunch/detail/export.h>

#include <stdexcept>

namespace ddplaunch {

// Throw this for a failure that a restart cannot fix, such as a damaged data file. The job ends
// with its message and exit code 1, whatever --max-restarts says.
class DDPLAUNCH_API PermanentFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Context::step throws this on every rank when the job must stop and its state is saved. It is not
// a std::exception, so that handlers for those do not catch it. Let it leave the trainer.
class DDPLAUNCH_API Stopped {};

}  // namespace ddplaunch
