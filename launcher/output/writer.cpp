#include "launcher/output/writer.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

namespace ddplaunch {
namespace {

// Returns 0, or the error.
int write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {  // Another user of our stdout has made it non-blocking.
      pollfd writable{.fd = descriptor, .events = POLLOUT, .revents = 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

int write_to(OutputFile& file, std::string_view bytes) {
  if (!file.unwritten_records) return file.failed ? 0 : write_all(file.descriptor.get(), bytes);
  file.unwritten_records->add(bytes);
  const int error = file.unwritten_records->write_to(file.descriptor.get());
  return file.failed ? 0 : error;  // One warning is enough.
}

}  // namespace

struct Writer::Shared {
  struct Chunk {
    std::shared_ptr<OutputFile> file;
    std::string bytes;
  };

  void work();

  std::shared_ptr<const FileDescriptor> wakeup;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Chunk> queue;
  std::size_t unwritten = 0;
  std::vector<WriteError> errors;
  bool is_awaited = false;
  bool is_closed = false;
};

void Writer::Shared::work() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return is_closed || !queue.empty(); });
    if (is_closed) return;
    for (const auto& [file, bytes] : std::exchange(queue, {})) {
      lock.unlock();
      const int error = write_to(*file, bytes);
      lock.lock();
      unwritten -= bytes.size();
      if (error != 0) {
        file->failed = true;
        errors.push_back({file->name, error});
      }
      if (std::exchange(is_awaited, false) || error != 0) eventfd_write(wakeup->get(), 1);
    }
  }
}

Writer::Writer(std::shared_ptr<const FileDescriptor> wakeup) : shared_(std::make_shared<Shared>()) {
  shared_->wakeup = std::move(wakeup);
  std::thread([shared = shared_] { shared->work(); }).detach();
}

Writer::~Writer() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->is_closed = true;
  shared_->changed.notify_one();
}

void Writer::write(const std::shared_ptr<OutputFile>& file, std::string_view bytes) {
  constexpr std::size_t kChunkBytes = std::size_t{64} << 10U;
  const std::scoped_lock lock(shared_->mutex);
  auto& queue = shared_->queue;
  if (queue.empty() || queue.back().file != file || queue.back().bytes.size() >= kChunkBytes) {
    queue.push_back({file, ""});
  }
  queue.back().bytes += bytes;
  shared_->unwritten += bytes.size();
  shared_->changed.notify_one();
}

bool Writer::is_full() {
  const std::scoped_lock lock(shared_->mutex);
  const bool full = shared_->unwritten >= kCapacityBytes;
  shared_->is_awaited = shared_->is_awaited || full;
  return full;
}

bool Writer::is_done() {
  const std::scoped_lock lock(shared_->mutex);
  const bool done = shared_->unwritten == 0;
  shared_->is_awaited = shared_->is_awaited || !done;
  return done;
}

std::vector<Writer::WriteError> Writer::take_errors() {
  const std::scoped_lock lock(shared_->mutex);
  return std::exchange(shared_->errors, {});
}

}  // namespace ddplaunch
