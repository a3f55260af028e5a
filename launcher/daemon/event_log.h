#pragma once

#include <boost/json/object.hpp>
#include <boost/json/value.hpp>
#include <chrono>
#include <filesystem>

#include "launcher/output/output.h"
#include "proto/json.h"

namespace ddplaunch {

// What has happened to a job, as a line of JSON for each event.
class EventLog {
 public:
  // With an empty `path`, events go nowhere.
  EventLog(Output& output, const std::filesystem::path& path)
      : output_(output), file_(path.empty() ? nullptr : output.open(path)) {
    if (file_) file_->unwritten_records.emplace();
  }

  void add(const char* event, const boost::json::object& fields) {
    using std::chrono::milliseconds;
    const auto now =
        duration_cast<milliseconds>(std::chrono::system_clock::now().time_since_epoch());
    boost::json::object line{{"version", 1}, {"time_ms", now.count()}, {"event", event}};
    line.insert(fields.begin(), fields.end());
    output_.write(file_, proto::valid_json(line) + '\n');
  }

 private:
  Output& output_;
  std::shared_ptr<OutputFile> file_;
};

}  // namespace ddplaunch
