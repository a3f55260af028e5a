#include "worker/worker.h"

#include <ddplaunch/context.h>
#include <ddplaunch/detail/linked_trainer.h>
#include <ddplaunch/failure.h>

#include "common/debugger.h"
#include "common/log.h"
#include "common/rank_sources.h"
#include "worker/check/self_check.h"
#include "worker/comm/claim.h"
#include "worker/comm/rendezvous.h"
#include "worker/device/device.h"
#include "worker/device/waits.h"
#include "worker/parallel/unreduced.h"
#include "worker/runtime/closing.h"
#include "worker/runtime/determinism.h"
#include "worker/runtime/exit_watch.h"
#include "worker/runtime/launcher_link.h"
#include "worker/runtime/services.h"
#include "worker/runtime/stacks.h"
#include "worker/runtime/trainer_library.h"
#include "worker/runtime/tuning.h"

namespace ddplaunch {
namespace {

// With no launcher, nobody reads it.
proto::StatusTable find_board(const RankInfo& info) {
  FileDescriptor memory = take_inherited(kProgressFdVariable);
  return memory ? proto::StatusTable::open(std::move(memory), info.local_world_size)
                : proto::StatusTable::create(info.local_world_size);
}

// Failures end the process from in here, so that they are reported before any connection closes.
template <class Work>
auto or_exit(const LauncherLink& link, Work work) {
  try {
    return work();
  } catch (...) {
    link.exit_with_exception(std::current_exception());
  }
}

// A trainer that is stopped has come to its end as well.
int call_trainer(TrainerEntry train, detail::Services& services) {
  Context context(services);  // NOLINT(misc-const-correctness): the trainer changes it.
  try {
    const int result = train(context);
    if (result != 0) services.boundary.linger_for_writes();
    return result;
  } catch (const Stopped&) {
    if (!services.boundary.exit_code()) throw;  // It is not ours.
    return 0;
  } catch (const PeerError&) {
    throw;  // No write can be finished without that rank.
  } catch (...) {
    services.boundary.linger_for_writes();
    throw;
  }
}

// Returns the rank's closing words.
std::string run_trainer(TrainerEntry linked_in, detail::Services& services, Rendezvous& rendezvous,
                        const LauncherLink& link) {
  const auto wind_up = [&] {
    services.profile.finish();
    services.boundary.wait_for_writes();
    UnreducedGradients::instance().require_unchanged();
    for (const c10::Device device : services.group.devices()) synchronize(device);
    services.audit.run(services.group.devices(), "at exit");
    services.group.lockstep().begin(kEndOfJob);
    return closing_words(services);
  };

  const TrainerEntry train = linked_in != nullptr ? linked_in : load_trainer(services.argv[0]);
  services.audit.run(services.group.devices(), "after start-up");
  // Not before that audit: exit() first destroys the statics that were made after this line.
  const ExitWatch exit_watch([&] {
    rendezvous.slip_away(or_exit(link, wind_up));
    services.metrics.finish(services.steps, {});
    // A trainer that has caught Stopped must not look as if it had finished.
    if (const int code = services.boundary.exit_code().value_or(0); code != 0) flush_and_exit(code);
  });
  if (std::getenv(kDebugVariable) != nullptr) await_debugger();
  services.profile.on_step(0);
  if (const int result = call_trainer(train, services); result != 0) {
    link.exit_with_return_value(result);
  }
  return wind_up();
}

// Returns the exit code.
int run_rank(TrainerEntry linked_in, char** trainer_argv, LauncherLink& link) {
  SelfCheck check(link);
  const bool checking = trainer_argv[0] == proto::kCheckArgument;
  const Variables environment = process_environment();
  const RankInfo info = read_rank_info(environment, own_ancestry());
  const Settings settings = read_settings(environment);
  link.set_rank(info.rank);
  tune_process(info, environment);
  if (settings.deterministic) use_deterministic_algorithms();
  Lockstep lockstep(find_board(info), info);
  watch_stacks([lockstep, rank = info.rank, alone = !link.has_launcher()](const std::string& stack,
                                                                          bool crashed) {
    lockstep.publish_stack(stack);
    if (alone) {
      log_error(fmt::format("rank {} {} in:\n{}", rank, crashed ? "crashed" : "is", stack));
    }
  });

  const auto [device, reason] = pin_device(settings, info.local_rank);
  if (info.rank == 0 && device_implied_by(settings) == DeviceKind::kAuto) {
    log_info(fmt::format("running on {}: {}.", device.is_cpu() ? "CPUs" : "GPUs", reason));
  }
  lockstep.begin("the rendezvous");
  std::optional<Lockstep::Waiting> waiting(std::in_place, lockstep);
  Rendezvous rendezvous(info, settings.collective_timeout, take_inherited(kStoreFdVariable));
  waiting.reset();
  Group group(rendezvous, settings.backend, device, lockstep);
  or_exit(link, [&] { claim_devices(group, group.devices()); });

  Metrics metrics(group, info, settings);
  std::string last_words;
  std::int64_t steps = 0;
  int code = kExitSuccess;
  {
    detail::Services services(group, metrics, info, settings, trainer_argv);
    if (checking) {
      or_exit(link, [&] { check.run(services); });
    } else {
      last_words =
          or_exit(link, [&] { return run_trainer(linked_in, services, rendezvous, link); });
    }
    steps = services.steps;
    code = services.boundary.exit_code().value_or(kExitSuccess);
  }
  // The Reducers are gone by now, and with them every other hold on the group.
  waiting.emplace(lockstep);
  const auto words_of_ranks = rendezvous.part(last_words, [&] { group.hang_up(); });
  waiting.reset();
  if (!checking) print_closing(metrics, steps, code == kExitSuccess, words_of_ranks);
  group.shut_down();
  if (checking) check.pass("shutdown");
  return code;
}

int with_link(const std::function<int(LauncherLink&)>& run) {
  LauncherLink link{FileDescriptor()};
  return or_exit(link, [&] {
    link = LauncherLink(take_inherited(kReportFdVariable));
    return run(link);
  });
}

}  // namespace

int detail::run_worker(int argc, char** argv) {
  return with_link([&](LauncherLink& link) {
    if (argc < 2 ||
        (argv[1][0] == '-' && !(link.has_launcher() && argv[1] == proto::kCheckArgument))) {
      throw Error(kExitUsage,
                  "usage: ddplaunch-worker TRAINER.so [its arguments]. It runs one rank and has no "
                  "flags; see ddplaunch --help.");
    }
    return run_rank(nullptr, argv + 1, link);
  });
}

int detail::run_linked_trainer(int (*train)(Context&), char** argv) {
  return with_link([&](LauncherLink& link) {
    require_matching_trainer(std::filesystem::read_symlink("/proc/self/exe"));
    return run_rank(train, argv, link);
  });
}

}  // namespace ddplaunch
