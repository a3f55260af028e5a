// ddplaunch_add_trainer compiles this into a trainer that is an executable.

#include <ddplaunch/detail/linked_trainer.h>

extern "C" int ddplaunch_main(ddplaunch::Context& ctx);

int main(int /*argc*/, char** argv) {
  return ddplaunch::detail::run_linked_trainer(ddplaunch_main, argv);
}
