#include "launcher/cli/torchrun_flags.h"

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

void without_effect(std::string_view /*text*/, std::string_view /*source*/) {}

Error pythons_own(std::string_view source, std::string_view fix) {
  return Error(kExitUsage, "{} works only inside torchrun's own Python process. {}", source, fix);
}

}  // namespace

void add_torchrun_flags(FlagSet& flags, CommandLine& line) {
  flags.begin_group("As in torchrun");
  flags.add_switch({"--module,-m", nullptr, "PROGRAM is a Python module", {"PET_MODULE"}},
                   line.python_module);
  flags.add_switch(
      {"--no-python", nullptr, "Run PROGRAM itself, even if it ends in .py", {"PET_NO_PYTHON"}},
      line.no_python);
  flags.add({"--role", "NAME", "ROLE_NAME, and the start of --tee's prefix", {"PET_ROLE"}},
            as_typed, line.naming.role);

  for (const char* name : {"--monitor-interval", "--start-method", "--event-log-handler"}) {
    flags.add({name, "VALUE"}, without_effect);
  }
  flags.add({"--run-path", nullptr, nullptr, {"PET_RUN_PATH"}},
            [](std::string_view text, std::string_view source) {
              if (parse_switch(text, source)) throw pythons_own(source, "Leave it out.");
            });
  flags.add({"--logs-specs", "NAME"}, [](std::string_view text, std::string_view source) {
    if (text != "default") throw pythons_own(source, "Use --log-dir, --tee and --redirects.");
  });
  flags.add({"--print-completion", "SHELL"},
            [](std::string_view /*text*/, std::string_view source) {
              throw pythons_own(source, "Use ddplaunch completion SHELL.");
            });
}

}  // namespace ddplaunch
