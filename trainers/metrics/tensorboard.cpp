// The file is a TFRecord of Event messages. Field numbers are those of TensorBoard's event.proto and summary.proto.
#include <bit>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <string>

#include <isa-l/crc.h>
#include <protozero/pbf_builder.hpp>

#include <quern/core/error.h>
#include <quern/trainers/metrics/tensorboard.h>

namespace quern::trainers {
namespace {

using protozero::pbf_builder;
using protozero::pbf_tag_type;

// NOLINTBEGIN(performance-enum-size): protozero asks for this type
enum class Event : pbf_tag_type { wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7 };
enum class Summary : pbf_tag_type { value = 1 };
enum class SummaryValue : pbf_tag_type { tag = 1, simple_value = 2 };
enum class SessionLog : pbf_tag_type { status = 1 };
// NOLINTEND(performance-enum-size)
constexpr int32_t session_start = 1;

double seconds_since_epoch() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string make_event(int64_t step, const auto& add_content) {
  std::string bytes;
  pbf_builder<Event> event(bytes);
  event.add_double(Event::wall_time, seconds_since_epoch());
  event.add_int64(Event::step, step);
  add_content(event);
  return bytes;
}

std::string bytes_of(auto number) { return {reinterpret_cast<const char*>(&number), sizeof(number)}; }

/// `bytes` and then their CRC-32C, rotated and offset as the format asks.
std::string with_checksum(std::string bytes) {
  const uint32_t crc =
      ~crc32_iscsi(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(bytes.size()), ~0U);
  return bytes + bytes_of(std::rotr(crc, 15) + 0xa282ead8U);
}

}  // namespace

// TensorBoard reads a folder's files in the order of their names.
EventFile::EventFile(const std::filesystem::path& folder, int64_t first_step)
    : path_(folder / fmt::format("events.out.tfevents.{:.6f}", seconds_since_epoch())) {
  create_directories(folder);
  out_.open(path_, std::ios::binary);
  append(make_event(0, [](auto& event) { event.add_string(Event::file_version, "brain.Event:2"); }));
  // A new run needs one too: TensorBoard purges only from the second start that it sees.
  append(make_event(first_step, [](auto& event) {
    pbf_builder<SessionLog>(event, Event::session_log).add_enum(SessionLog::status, session_start);
  }));
}

void EventFile::write(const StepMetrics& metrics) {
  append(make_event(metrics.step, [&](auto& event) {
    pbf_builder<Summary> summary(event, Event::summary);
    for (const auto& [tag, value] : scalars_of(metrics)) {
      if (!value) continue;
      pbf_builder<SummaryValue> entry(summary, Summary::value);
      entry.add_string(SummaryValue::tag, tag.data(), tag.size());
      entry.add_float(SummaryValue::simple_value, static_cast<float>(*value));
    }
  }));
}

void EventFile::append(std::string event) {
  out_ << with_checksum(bytes_of(uint64_t{event.size()}));
  out_ << with_checksum(std::move(event)) << std::flush;
  if (!out_) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace quern::trainers
