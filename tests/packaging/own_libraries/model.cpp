#include <ddplaunch/context.h>

std::int64_t count_ranks(ddplaunch::Context& ctx) { return ctx.sum(1); }
