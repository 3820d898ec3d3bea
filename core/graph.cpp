#include <algorithm>
#include <atomic>
#include <ranges>

#include <quern/core/graph.h>
#include <quern/core/raw.h>
#include <quern/core/runtime/runtime.h>
#include <quern/core/scope_exit.h>

namespace quern {
namespace {

using runtime::Runtime;

struct Piece {
  runtime::Recording recording;
  std::function<void()> then_on_host;
  std::string name;  ///< of that
};

struct Write {
  std::weak_ptr<Storage> storage;
  int64_t version;

  bool is_outdated() const {
    const auto alive = storage.lock();
    return !alive || alive->version() != version;
  }
};

std::atomic<int64_t> current_epoch = 0;
thread_local bool in_replay = false;

}  // namespace

struct Graph::State {
  static inline State* being_captured = nullptr;

  static State& of_capture(const char* asker) {
    require(being_captured != nullptr, "Graph::{}: nothing is being captured", asker);
    return *being_captured;
  }

  Device device;
  std::function<void()> first_on_host;  ///< it outlives the pieces, so it can own what they use
  std::vector<Piece> pieces;
  runtime::CapturedMemory memory;
  std::vector<Write> writes;  ///< once captured, the last to each storage that has outlived that
};

Graph::Graph(Device device, const std::function<void()>& body) : state_(std::make_unique<State>(State{device})) {
  Runtime& runtime = Runtime::of(device);
  runtime.begin_capture(Stream::current(device).index());
  ++current_epoch;
  const Override target(State::being_captured, state_.get());
  const ScopeExit finish([&] {
    ++current_epoch;
    auto [last, memory] = runtime.end_capture();
    state_->pieces.push_back({std::move(last)});
    state_->memory = std::move(memory);
    std::erase_if(state_->writes, std::mem_fn(&Write::is_outdated));
  });
  body();
}

Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

void Graph::replay() const {
  if (state_->first_on_host) state_->first_on_host();
  const Override inside(in_replay, true);
  Runtime& runtime = Runtime::of(state_->device);
  const bool had_lost_tensor = has_lost_tensor();
  for (const Write& write : state_->writes) {
    if (const auto storage = write.storage.lock()) storage->mark_written();
  }
  for (const Piece& piece : state_->pieces) {
    runtime.replay(piece.recording, Stream::current(state_->device).index());
    ++current_epoch;
    if (!piece.then_on_host) continue;
    piece.then_on_host();
    require(had_lost_tensor || !has_lost_tensor(),
            "between the pieces of a graph, {} has replaced a tensor that the graph uses, which cannot follow that; "
            "declare it capturable, or run without graphs",
            piece.name);
  }
}

void Graph::note_use(const std::shared_ptr<Storage>& storage, bool writes) {
  State& state = State::of_capture("note_use");
  if (storage->device() != state.device) return;
  Runtime::of(state.device).note_captured(storage->block());
  if (writes) state.writes.push_back({storage, storage->version()});
}

int64_t Graph::pieces() const { return std::ssize(state_->pieces); }

bool Graph::has_lost_tensor() const {
  return std::ranges::any_of(state_->memory.older, &std::weak_ptr<Block>::expired);
}

bool Graph::capturing() { return State::being_captured != nullptr; }

bool Graph::replaying() { return in_replay; }

void Graph::cut(std::function<void()> on_host, std::string name) {
  State& state = State::of_capture("cut");
  state.pieces.push_back({Runtime::of(state.device).cut_capture(), std::move(on_host), std::move(name)});
}

int64_t Graph::cuts() { return std::ssize(State::of_capture("cuts").pieces); }

void Graph::before_replay(std::function<void()> on_host) {
  State& state = State::of_capture("before_replay");
  if (!state.first_on_host) state.first_on_host = std::move(on_host);
}

Tensor Graph::peek(const Tensor& x) {
  if (!x) return {};
  const Block unowned{.data = x.storage()->data("peek")};
  return {std::make_shared<Storage>(x.device(), std::make_shared<Block>(unowned), 0), x.dtype(), x.shape(), x.strides(),
          x.offset()};
}

void Graph::lend(const Tensors& peeked, const std::function<void(Tensors)>& use) {
  Tensors lent;
  Tensors extents;  // each from its first element to its last
  for (const Tensor& x : peeked) {
    if (!x || x.numel() == 0) {
      lent.push_back(x);
      extents.emplace_back();
      continue;
    }
    extents.emplace_back(x.storage(), x.dtype(), Shape{extent_of(x.shape(), x.strides())}, Shape{1}, x.offset());
    lent.emplace_back(std::make_shared<Storage>(x.device(), ""), x.dtype(), x.shape(), x.strides(), 0);
    lent.back().storage()->bind(extents.back());
  }
  const ScopeExit copy_kept([&] {
    for (const auto& [x, extent] : std::views::zip(lent, extents)) {
      if (extent && x.storage().use_count() > 1) x.storage()->bind(raw::clone(extent));
    }
  });
  use(lent);
}

int64_t Graph::epoch() { return current_epoch; }

}  // namespace quern
