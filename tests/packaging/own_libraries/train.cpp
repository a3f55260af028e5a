#include <ddplaunch/context.h>
#include <ddplaunch/main.h>

#include <iostream>

int count_call();
std::int64_t count_ranks(ddplaunch::Context& ctx);

static int train(ddplaunch::Context& ctx) {
  std::cout << count_ranks(ctx) << " ranks, call " << count_call() << '\n';
  ctx.step();
  if (!ctx.args().empty()) throw std::runtime_error(ctx.args()[0]);
  return 0;
}
DDPLAUNCH_MAIN(train)
