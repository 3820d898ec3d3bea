#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <quern/core/runtime/allocator.h>
#include <quern/core/runtime/history.h>
#include <quern/core/runtime/holds.h>
#include <quern/core/storage.h>

namespace quern::runtime {

/// A captured stretch of work, and all that its replay must declare.
struct Recording {
  Work replay;
  std::vector<Access> accesses;
  std::vector<int> streams;
};

/// What all the pieces of a capture use.
struct CapturedMemory {
  std::shared_ptr<void> pin;                ///< keeps it from other use
  std::vector<std::weak_ptr<Block>> older;  ///< those that were there before the capture
};

/// One device's streams, memory and history. It is the only code that makes a stream wait.
class Runtime {
 public:
  /// Sees each launch's queue just before its work is queued, and returns what to call just after.
  using Observer = std::function<Work(const char* name, int stream, Queue& queue)>;

  static Runtime& of(Device device);
  Runtime(Device device, std::unique_ptr<Backend> backend);

  Backend& backend() { return *backend_; }
  int stream_index(std::string_view name);
  std::string stream_name(int stream);
  void set_observer(Observer observer);

  Mark launch(const char* name, int stream, std::span<const Access> accesses, Work work);
  /// Memory for the launch whose work is running now.
  std::byte* scratch(int64_t bytes);
  void synchronize(Mark mark);
  void synchronize();
  /// That of any launch that has failed by now. It does not wait.
  void throw_pending_error();

  /// Says that the stream's latest launch is a collective, which keeps multiprocessors from other kernels.
  void expect_hold(int stream, int multiprocessors, double microseconds);
  /// How many the launch in progress, which takes about that long, should do without.
  int held_multiprocessors(double microseconds);

  std::shared_ptr<Block> allocate(int64_t bytes, int stream);
  MemoryStats memory_stats();
  void reset_peak_memory();

  bool capturing() const { return capture_.has_value(); }
  void refuse_in_capture(const char* what) const;
  void begin_capture(int origin);
  /// Ends the current piece of the capture, and starts the next.
  Recording cut_capture();
  /// Says that a launch of the capture uses `block`.
  void note_captured(const std::shared_ptr<Block>& block);
  /// Returns the last piece too.
  std::pair<Recording, CapturedMemory> end_capture();
  void replay(const Recording& recording, int stream);

 private:
  /// Who must wait for whom. Each piece of a capture gets a fresh one, so no event crosses its edge.
  struct Timeline {
    History history;
    Holds holds;
    std::vector<Ticket> issued;
    std::vector<std::vector<Ticket>> awaited;  ///< by waiting stream, then by awaited stream

    void resize(size_t streams);
  };
  struct Capture {
    int origin = 0;
    int64_t first_block = 0;
    Timeline timeline;
    std::vector<Access> touched;                    ///< by the finished pieces
    std::vector<Block> retired;                     ///< older than the capture, and freed during it
    std::map<int64_t, std::weak_ptr<Block>> older;  ///< that it uses, by serial
  };
  struct InFlight {
    Mark mark;
    std::vector<std::shared_ptr<Block>> scratch;
    bool timed = false;  ///< it has said how long it takes; otherwise its bytes tell
  };

  Timeline& timeline() { return capture_ ? capture_->timeline : eager_; }
  void wait(int stream, Mark mark);
  void order(Mark mark, std::span<const Access> accesses);
  void free_soon(const Block& block) noexcept;
  void free_dropped();
  void free(const Block& block) noexcept;
  void poison(const Block& block);
  void begin_piece();
  Recording end_piece();

  Device device_;
  std::recursive_mutex mutex_;
  std::mutex dropped_mutex_;
  std::vector<Block> dropped_;  ///< while another thread held `mutex_`
  std::unique_ptr<Backend> backend_;
  Allocator allocator_;
  std::vector<std::string> names_;
  std::vector<std::unique_ptr<Queue>> queues_;
  Timeline eager_;
  std::optional<Capture> capture_;
  InFlight* in_flight_ = nullptr;
  Observer observer_;
  int64_t blocks_made_ = 0;
  std::minstd_rand stress_{std::random_device{}()};
};

}  // namespace quern::runtime
