#include "worker/worker.h"

#include <ddplaunch/context.h>
#include <ddplaunch/detail/linked_trainer.h>
#include <ddplaunch/failure.h>
#include <unistd.h>

#include "common/debugger.h"
#include "common/log.h"
#include "common/rank_sources.h"
#include "worker/check/self_check.h"
#include "worker/comm/world.h"
#include "worker/device/device.h"
#include "worker/runtime/closing.h"
#include "worker/runtime/runtime.h"
#include "worker/runtime/standby.h"
#include "worker/runtime/trainer_library.h"
#include "worker/runtime/tuning.h"
#include "worker/status/launcher_link.h"
#include "worker/status/stacks.h"

namespace ddplaunch {
namespace {

// Calls `on_success` if the trainer ends with exit(0), and does not return, while this lives.
class ExitHook {
 public:
  explicit ExitHook(std::function<void()> on_success) : on_success_(std::move(on_success)) {
    active = this;
    on_exit(handle_exit, nullptr);
  }
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook() { active = nullptr; }

 private:
  static void handle_exit(int status, void* /*unused*/) {
    if (status == 0 && active != nullptr && getpid() == active->pid_) active->on_success_();
  }

  static inline const ExitHook* active = nullptr;
  std::function<void()> on_success_;
  pid_t pid_ = getpid();  // A child that the trainer forks inherits the handler.
};

// Without a launcher, the worker makes a table that nobody else reads.
proto::StatusTable find_status_table(const RankInfo& info) {
  FileDescriptor memory = take_inherited(kProgressFdVariable);
  return memory ? proto::StatusTable::open(std::move(memory), info.local_world_size)
                : proto::StatusTable::create(info.local_world_size);
}

// A failure ends the process from here, so that it is reported before any connection closes.
template <class Work>
auto or_exit(const LauncherLink& link, Work work) {
  try {
    return work();
  } catch (...) {
    link.exit_with_exception(std::current_exception());
  }
}

// stacks.cpp cuts off stacks at this function and the next, which it finds by their names.
int call_trainer(TrainerEntry train, Context& context, StepController& controller) {
  try {
    const int result = train(context);
    if (result != 0) controller.wait_briefly_for_writes();
    return result;
  } catch (const Stopped&) {
    if (!controller.exit_code()) throw;  // The trainer has thrown it itself.
    return 0;
  } catch (const PeerError&) {
    throw;  // No write can be finished without the rank that has failed.
  } catch (...) {
    controller.wait_briefly_for_writes();
    throw;
  }
}

// Returns this rank's summary.
std::string run_trainer(TrainerEntry linked_in, detail::Runtime& runtime,
                        const LauncherLink& link) {
  const ProcessGroup& group = runtime.group;
  StepController& controller = runtime.controller;
  const auto finish = [&] {
    runtime.profile.finish();
    controller.wait_for_writes();
    runtime.registry.unreduced.require_unchanged();
    runtime.parallel.finite_check().require_finite_on_this_rank();
    for (const c10::Device device : group.devices()) synchronize(device);
    runtime.audit.run(group.devices(), "at exit");
    group.checker().begin(kEndOfJob);
    return rank_summary(group, runtime.timer, runtime.metrics);
  };

  const TrainerEntry train = linked_in != nullptr ? linked_in : load_trainer(runtime.argv[0]);
  runtime.audit.run(group.devices(), "after start-up");
  // This comes after the audit, because exit() destroys newer statics before it runs the hook.
  const ExitHook exit_hook([&] {
    runtime.world.rendezvous().finish_without_waiting(or_exit(link, finish));
    runtime.metrics.finish(controller.steps(), {});
    // A trainer that has caught Stopped must not look as if it had finished.
    if (const int code = controller.exit_code().value_or(0); code != 0) flush_and_exit(code);
  });
  if (std::getenv(kDebugVariable) != nullptr) await_debugger();
  runtime.profile.on_step(0);
  Context context(runtime);
  if (const int result = call_trainer(train, context, controller); result != 0) {
    link.exit_with_return_value(result);
  }
  return finish();
}

// Returns the exit code.
int run_rank(TrainerEntry linked_in, char** trainer_argv, LauncherLink& link) {
  SelfCheck check(link);
  const bool is_check = trainer_argv[0] == proto::kCheckArgument;
  const Variables environment = process_environment();
  const RankInfo info = read_rank_info(environment, own_ancestry());
  const Settings settings = read_settings(environment);
  link.set_rank(info.rank);
  tune_process(info, settings, environment);
  StatusReporter status(find_status_table(info), info.local_rank);
  watch_stacks([status, rank = info.rank, alone = !link.has_launcher()](const std::string& stack,
                                                                        bool crashed) {
    status.publish_stack(stack);
    if (alone) {
      log_error(fmt::format("rank {} {} in:\n{}", rank, crashed ? "crashed" : "is", stack));
    }
  });

  const auto [device, reason] = pin_device(settings, info.local_rank);
  if (info.rank == 0 && device_implied_by(settings) == DeviceKind::kAuto) {
    log_info(fmt::format("running on {}: {}.", device.is_cpu() ? "CPUs" : "GPUs", reason));
  }
  World world(info, settings, device, status, take_inherited(kStoreFdVariable));
  or_exit(link, [&] { world.claim_devices({world.group().device()}); });

  Metrics metrics(world.group(), status, info, settings);
  std::string summary;
  std::int64_t steps = 0;
  int code = kExitSuccess;
  {
    detail::Runtime runtime(world, status, metrics, settings, trainer_argv);
    if (is_check) {
      Context context(runtime);
      or_exit(link, [&] { check.run(context, world); });
    } else {
      link.advice_for = std::bind_front(&CurrentSlices::advice_for, &runtime.slices);
      summary = or_exit(link, [&] { return run_trainer(linked_in, runtime, link); });
      link.advice_for = nullptr;
    }
    steps = runtime.controller.steps();
    code = runtime.controller.exit_code().value_or(kExitSuccess);
  }

  // The Runtime is gone, so nothing else keeps the connections open.
  std::optional<StatusReporter::Waiting> waiting(std::in_place, status);
  const auto summaries =
      world.rendezvous().finish(summary, [&] { world.close_host_connections(); });
  waiting.reset();
  if (!is_check) print_closing(metrics, steps, code == kExitSuccess, summaries);
  world.shut_down();
  if (is_check) check.pass("shutdown");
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
  if (argc == 2 && argv[1] == proto::kServeStoreArgument &&
      std::getenv(kStoreFdVariable) != nullptr) {
    serve_store(take_inherited(kStoreFdVariable), take_inherited(kReportFdVariable));
    flush_and_exit(kExitSuccess);
  }
  stand_by_if_asked();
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
