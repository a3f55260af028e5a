#pragma once

// Everything that a trainer needs from ddplaunch. Names in ddplaunch::detail are not for trainers.

#include <ddplaunch/averaged_weights.h>
#include <ddplaunch/captured_step.h>
#include <ddplaunch/checkpoints.h>
#include <ddplaunch/compiled_module.h>
#include <ddplaunch/context.h>
#include <ddplaunch/datasets.h>
#include <ddplaunch/failure.h>
#include <ddplaunch/forked_rng.h>
#include <ddplaunch/group.h>
#include <ddplaunch/loader.h>
#include <ddplaunch/main.h>
#include <ddplaunch/optim.h>
#include <ddplaunch/options.h>
#include <ddplaunch/precision.h>
#include <ddplaunch/recompute.h>
#include <ddplaunch/sampling.h>
#include <ddplaunch/sharded.h>
#include <ddplaunch/stream.h>
#include <ddplaunch/sync_batch_norm.h>
#include <ddplaunch/tensor_parallel.h>
#include <ddplaunch/version.h>
#include <ddplaunch/warmup_lr.h>
#include <ddplaunch/weights.h>
