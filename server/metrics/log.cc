#include "server/metrics/log.h"

#include "google/protobuf/util/json_util.h"
#include "google/protobuf/wrappers.pb.h"
#include "server/engine/requests/check.h"
#include "spdlog/pattern_formatter.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace winnow {
namespace {

class JsonMessage final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& line, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    google::protobuf::StringValue text;
    text.set_value(line.payload.data(), line.payload.size());
    std::string json;
    // Text that is not UTF-8 has no JSON.
    if (!google::protobuf::util::MessageToJsonString(text, &json).ok()) json = "null";
    out.append(json);
  }
  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JsonMessage>();
  }
};

}  // namespace

absl::Status StartLog(const std::string& format) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("winnow"));
  if (format == "text") return absl::OkStatus();
  if (format != "json") return Invalid("log_format is %s, and must be text or json", Quote(format));
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<JsonMessage>('*').set_pattern(
      R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l","message":%*})");
  spdlog::set_formatter(std::move(formatter));
  return absl::OkStatus();
}

}  // namespace winnow
