#pragma once

#include <boost/describe/class.hpp>

#include "proto/control.h"
#include "proto/messages.h"

// The JSON fields of the structs that several kinds of message contain.
namespace ddplaunch::proto {

BOOST_DESCRIBE_STRUCT(Failure, (), (message, caused_by_peer, permanent, culprit, stack))
BOOST_DESCRIBE_STRUCT(RankStatus, (), (rank, pid, device, state, step, collective, host))

}  // namespace ddplaunch::proto
