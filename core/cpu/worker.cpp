#include <quern/core/cpu/worker.h>
#include <quern/core/runtime/callback.h>

namespace quern::cpu {
namespace {

constexpr size_t max_pending = 1 << 16;

}  // namespace

Worker::Worker(runtime::FirstError& error) : thread_([this, &error] { serve(error); }) {}

Worker::~Worker() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Worker::push(runtime::Work work) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return pending_.size() < max_pending; });
  pending_.push_back(std::move(work));
  if (pending_.size() == 1) changed_.notify_all();
}

void Worker::serve(runtime::FirstError& error) {
  runtime::in_callback = true;
  for (std::deque<runtime::Work> batch;; batch.clear()) {
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || !pending_.empty(); });
      if (pending_.empty()) return;
      batch.swap(pending_);
    }
    changed_.notify_all();
    for (runtime::Work& work : batch) error.guard(std::exchange(work, nullptr));
  }
}

void Progress::reach(runtime::Ticket ticket) {
  const std::scoped_lock lock(mutex_);
  reached_ = ticket;
  if (!awaited_.empty() && *awaited_.begin() <= ticket) advanced_.notify_all();
}

void Progress::wait_for(runtime::Ticket ticket) {
  std::unique_lock lock(mutex_);
  const auto entry = awaited_.insert(ticket);
  advanced_.wait(lock, [&] { return reached_ >= ticket; });
  awaited_.erase(entry);
}

}  // namespace quern::cpu
