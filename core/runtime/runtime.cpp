#include <algorithm>
#include <ranges>

#include <quern/core/out_of_memory.h>
#include <quern/core/runtime/runtime.h>
#include <quern/core/scope_exit.h>

namespace quern::runtime {

namespace {

double microseconds_to_move(std::span<const Access> accesses) {
  constexpr double bytes_per_microsecond = 3e6;
  int64_t bytes = 0;
  for (const Access& access : accesses) bytes += access.end - access.begin;
  return static_cast<double>(bytes) / bytes_per_microsecond;
}

}  // namespace

Runtime::Runtime(Device device, std::unique_ptr<Backend> backend)
    : device_(device), backend_(std::move(backend)), allocator_(*backend_) {
  stream_index("compute");
}

void Runtime::Timeline::resize(size_t streams) {
  issued.resize(streams);
  awaited.resize(streams);
  for (auto& row : awaited) row.resize(streams);
}

int Runtime::stream_index(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const auto index = static_cast<size_t>(std::ranges::find(names_, name) - names_.begin());
  if (index == names_.size()) {
    queues_.push_back(backend_->make_queue(/*urgent=*/index > 0));
    names_.emplace_back(name);
    eager_.resize(names_.size());
    timeline().resize(names_.size());
  }
  return static_cast<int>(index);
}

std::string Runtime::stream_name(int stream) {
  const std::scoped_lock lock(mutex_);
  return names_[stream];
}

void Runtime::set_observer(Observer observer) {
  const std::scoped_lock lock(mutex_);
  require(!observer || !observer_, "a trace is already running");
  observer_ = std::move(observer);
}

// Ordering

void Runtime::wait(int stream, Mark mark) {
  Ticket& awaited = timeline().awaited[stream][mark.stream];
  if (mark.stream == stream || mark.ticket <= awaited) return;
  queues_[stream]->wait(*queues_[mark.stream], mark.ticket);
  awaited = mark.ticket;
}

void Runtime::order(Mark mark, std::span<const Access> accesses) {
  std::vector<Ticket> needed(queues_.size());
  if (capture_) needed[capture_->origin] = 1;  // a stream's first use forks it from the start of the capture
  for (const Access& access : accesses) timeline().history.add(access, mark, needed);
  for (int other = 0; other < std::ssize(needed); ++other) wait(mark.stream, {other, needed[other]});
}

Mark Runtime::launch(const char* name, int stream, std::span<const Access> accesses, Work work) {
  const std::scoped_lock lock(mutex_);
  require(in_flight_ == nullptr, "{} was launched from inside another launch", name);
  Queue& queue = *queues_[stream];
  InFlight launch{.mark = {stream, ++timeline().issued[stream]}};
  in_flight_ = &launch;
  const ScopeExit finish([&] {
    in_flight_ = nullptr;
    queue.signal(launch.mark.ticket);
  });

  order(launch.mark, accesses);
  if (settings().stress && stress_() % 16 == 0) queue.run(backend_->stall({static_cast<double>(stress_() % 400)}));
  const Work observed = observer_ && !capture_ ? observer_(name, stream, queue) : nullptr;
  queue.run(std::move(work));
  if (observed) observed();
  if (stream == 0 && !launch.timed) held_multiprocessors(microseconds_to_move(accesses));
  return launch.mark;
}

std::byte* Runtime::scratch(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  require(in_flight_ != nullptr, "scratch memory exists only inside a launch");
  const Block& block = *in_flight_->scratch.emplace_back(allocate(bytes, in_flight_->mark.stream));
  const Access access{block.data, block.data + block.bytes, true};
  order(in_flight_->mark, {&access, 1});
  return block.data;
}

void Runtime::synchronize(Mark mark) {
  const std::scoped_lock lock(mutex_);
  queues_[mark.stream]->synchronize(mark.ticket);
  backend_->throw_pending_error();
}

void Runtime::synchronize() {
  const std::scoped_lock lock(mutex_);
  refuse_in_capture("waiting for the device");
  for (int stream = 0; stream < std::ssize(queues_); ++stream) {
    const bool unfinished = in_flight_ != nullptr && in_flight_->mark.stream == stream;
    queues_[stream]->synchronize(eager_.issued[stream] - (unfinished ? 1 : 0));
  }
  backend_->throw_pending_error();
}

void Runtime::throw_pending_error() {
  const std::scoped_lock lock(mutex_);
  if (!capture_) backend_->throw_pending_error();
}

void Runtime::expect_hold(int stream, int multiprocessors, double microseconds) {
  const std::scoped_lock lock(mutex_);
  timeline().holds.add({stream, timeline().issued[stream]}, multiprocessors, microseconds);
}

int Runtime::held_multiprocessors(double microseconds) {
  const std::scoped_lock lock(mutex_);
  in_flight_->timed = true;
  return timeline().holds.during(microseconds, timeline().awaited[in_flight_->mark.stream]);
}

// Memory

std::shared_ptr<Block> Runtime::allocate(int64_t bytes, int stream) {
  const std::scoped_lock lock(mutex_);
  free_dropped();
  bytes = std::max<int64_t>(bytes, 4);
  std::byte* data = allocator_.allocate(bytes, stream);
  if (data == nullptr && !capture_) {
    synchronize();
    free_dropped();
    allocator_.trim();
    data = allocator_.allocate(bytes, stream);
  }
  if (data == nullptr) {
    const auto gib = [](int64_t n) { return static_cast<double>(n) / (1 << 30); };
    const MemoryStats& stats = allocator_.stats();
    throw OutOfMemory(
        fmt::format(
            "out of memory on {}: {:.2f} GiB more were needed, with {:.2f} GiB in tensors and {:.2f} GiB reserved",
            device_, gib(bytes), gib(stats.used), gib(stats.reserved)),
        stats.used);
  }
  const std::shared_ptr<Block> block(new Block{data, bytes, stream, ++blocks_made_}, [this](const Block* done) {
    free_soon(*done);
    delete done;
  });
  poison(*block);
  return block;
}

/// A stream's thread may drop a tensor's last owner while the host holds the lock and waits for that very stream.
void Runtime::free_soon(const Block& block) noexcept {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) return free(block);
  const std::scoped_lock lock(dropped_mutex_);
  dropped_.push_back(block);
}

void Runtime::free_dropped() {
  std::unique_lock lock(dropped_mutex_);
  const std::vector<Block> blocks = std::exchange(dropped_, {});
  lock.unlock();
  for (const Block& block : blocks) free(block);
}

void Runtime::free(const Block& block) noexcept {
  if (capture_ && block.serial < capture_->first_block) {
    // Every replay expects what it held before the capture, so the capture must not reuse it.
    capture_->retired.push_back(block);
    return;
  }
  if (settings().stress && !allocator_.is_pinned(block.data)) poison(block);
  allocator_.free(block.data, block.bytes);
}

void Runtime::poison(const Block& block) {
  if (!settings().stress || in_flight_ != nullptr) return;
  const Access access{block.data, block.data + block.bytes, true};
  launch("poison", block.stream, {&access, 1}, backend_->fill_with_nan({block.data, static_cast<size_t>(block.bytes)}));
}

MemoryStats Runtime::memory_stats() {
  const std::scoped_lock lock(mutex_);
  free_dropped();
  return allocator_.stats();
}

void Runtime::reset_peak_memory() {
  const std::scoped_lock lock(mutex_);
  allocator_.stats().peak = allocator_.stats().used;
}

// Capture

void Runtime::refuse_in_capture(const char* what) const {
  require(!capturing(), "{} is not possible while a graph is being captured", what);
}

void Runtime::begin_capture(int origin) {
  const std::scoped_lock lock(mutex_);
  refuse_in_capture("starting another capture");
  capture_ = Capture{.origin = origin, .first_block = blocks_made_ + 1};
  begin_piece();
}

void Runtime::begin_piece() {
  timeline() = {};
  timeline().resize(queues_.size());
  const int origin = capture_.value().origin;
  backend_->begin_capture(*queues_[origin]);
  queues_[origin]->signal(++timeline().issued[origin]);
}

Recording Runtime::end_piece() {
  Capture& capture = capture_.value();
  Recording recording{.accesses = capture.timeline.history.accesses()};
  for (int stream = 0; stream < std::ssize(queues_); ++stream) {
    const Ticket last = capture.timeline.issued[stream];
    if (last > 0) recording.streams.push_back(stream);
    wait(capture.origin, {stream, last});
  }
  capture.touched.append_range(recording.accesses);
  recording.replay = backend_->end_capture(*queues_[capture.origin]);
  return recording;
}

Recording Runtime::cut_capture() {
  const std::scoped_lock lock(mutex_);
  Recording recording = end_piece();
  begin_piece();
  return recording;
}

void Runtime::note_captured(const std::shared_ptr<Block>& block) {
  const std::scoped_lock lock(mutex_);
  if (capture_ && block->serial < capture_->first_block) capture_->older.try_emplace(block->serial, block);
}

std::pair<Recording, CapturedMemory> Runtime::end_capture() {
  const std::scoped_lock lock(mutex_);
  const ScopeExit leave([&] {
    const std::vector<Block> retired = std::move(capture_.value().retired);
    capture_.reset();
    for (const Block& block : retired) free(block);
  });
  Recording recording = end_piece();
  const Capture& capture = capture_.value();
  return {std::move(recording),
          {allocator_.pin(capture.touched), {std::from_range, capture.older | std::views::values}}};
}

void Runtime::replay(const Recording& recording, int stream) {
  const std::scoped_lock lock(mutex_);
  refuse_in_capture("replaying a graph");
  // A communicator's collectives keep their order by sharing a stream, so a replay takes its turn on each of its own.
  for (const int other : recording.streams) wait(stream, {other, eager_.issued[other]});
  const Mark mark = launch("graph", stream, recording.accesses, recording.replay);
  for (const int other : recording.streams) {
    if (other == stream) continue;
    wait(other, mark);
    queues_[other]->signal(++eager_.issued[other]);
  }
}

}  // namespace quern::runtime
