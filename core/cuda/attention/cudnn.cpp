// cuDNN's flash attention. Scores and probabilities never reach memory, and q, k, v and their gradients are used where
// they lie in the packed projection. This file is slow to compile, so it holds nothing else.
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <cudnn_frontend.h>

#include <quern/core/cuda/attention/hopper.h>
#include <quern/core/cuda/attention/seed.h>
#include <quern/core/cuda/context.h>

namespace quern::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Node = fe::graph::Tensor_attributes;

/// An operand's place in its call's list, and so its id in the graph.
enum Port : uint8_t {
  q_port,
  k_port,
  v_port,
  y_port,
  stats_port,
  dy_port,
  dq_port,
  dk_port,
  dv_port,
  seed_port,
  offset_port,
  bias_port,
  query_lengths_port,
  key_lengths_port,
  ragged_ports  ///< and up: the offsets of q, k, v, y and the stats
};

/// A gradient shares the ragged offsets of its operand.
size_t ragged_index(Port port) {
  if (port == dy_port) return y_port;
  return port < dy_port ? port : port - dq_port;
}

/// How attention is kept within documents: see documents.h.
enum class Masking : uint8_t { none, bias, segments };

/// Segments skip the hidden scores. But cuDNN's workspace then grows with their number times the sequence's length (or
/// its square) in deterministic mode, on other GPUs than these, and for other heads.
Masking masking_for(const AttentionInputs& inputs) {
  if (!inputs.starts) return Masking::none;
  const bool compact = !settings().deterministic && (properties().major == 9 || properties().major == 10) &&
                       inputs.k.shape[3] % 16 == 0 && inputs.v.shape[3] % 16 == 0;
  return compact ? Masking::segments : Masking::bias;
}

int64_t id_of(size_t port) { return static_cast<int64_t>(port) + 1; }

void check_dnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) fail("attention: cuDNN failed: {}", cudnnGetErrorString(status));
}

/// Never destroyed, like the graphs, because CUDA may shut down before static objects do.
cudnnHandle_t handle() {
  static auto* const instance = [] {
    cudnnHandle_t made = nullptr;
    check_dnn(cudnnCreate(&made));
    return made;
  }();
  return instance;
}

/// Sizes and strides in cuDNN's order: batch, heads, seq, dim.
struct Layout {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  auto operator<=>(const Layout&) const = default;
};

Layout layout_of(In x) {
  const Shape& shape = x.shape;
  if (shape.rank() == 3) return {{shape[0], shape[1], shape[2], 1}, {shape[1] * shape[2], shape[2], 1, 1}};
  // The stride of a dimension of size 1 is arbitrary, but cuDNN checks it.
  for (int dim = 2; dim >= 0; --dim) {
    if (shape[dim] == 1) x.strides[dim] = shape[dim + 1] * x.strides[dim + 1];
  }
  return {{shape[0], shape[2], shape[1], shape[3]}, {x.strides[0], x.strides[2], x.strides[1], x.strides[3]}};
}

/// The batch becomes the segments. Stats go by token: in any other order, backward gives zeros without a word.
Layout as_segments(Layout layout, size_t port) {
  const int64_t heads = layout.sizes[1];
  const int64_t seq = layout.sizes[2];
  layout.sizes[0] = Segments::capacity(layout.sizes[0], seq);
  if (port == stats_port) layout.strides = {heads * seq, 1, heads, 1};
  return layout;
}

struct Problem {
  std::vector<Layout> layouts;  ///< by port
  float scale;
  bool causal;
  float dropout;
  bool deterministic;
  Masking masking;
  int64_t tokens;

  auto operator<=>(const Problem&) const = default;
};

class Builder {
 public:
  Builder(const Problem& problem, Graph& graph) : problem_(problem), graph_(graph) {
    graph_.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    for (size_t i = 0; problem.masking == Masking::segments && i < Segments::operands; ++i) {
      offsets_.push_back(list(ragged_ports + i, size(0) + 1, fe::DataType_t::INT64));
    }
  }

  void add_forward() {
    auto options = common_options<fe::graph::SDPA_attributes>().set_generate_stats(true);
    const auto [y, stats] = graph_.sdpa(input(q_port), input(k_port), input(v_port), options);
    describe(y->set_output(true), y_port);
    describe(stats->set_output(true), stats_port);
  }

  void add_backward() {
    auto options =
        common_options<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(problem_.deterministic);
    if (problem_.masking == Masking::segments) {
      const int64_t in_whole_tiles = round_up(problem_.tokens, 128);
      options.set_max_total_seq_len_q(in_whole_tiles).set_max_total_seq_len_kv(in_whole_tiles);
    }
    const auto [dq, dk, dv] = graph_.sdpa_backward(input(q_port), input(k_port), input(v_port), input(y_port),
                                                   input(dy_port), input(stats_port), options);
    describe(dq->set_output(true), dq_port);
    describe(dk->set_output(true), dk_port);
    describe(dv->set_output(true), dv_port);
  }

 private:
  int64_t size(int dim) const { return problem_.layouts[q_port].sizes[dim]; }

  template <class Options>
  Options common_options() {
    Options options;
    options.set_name("attention").set_attn_scale(problem_.scale).set_causal_mask(problem_.causal);
    if (problem_.dropout > 0) {
      options.set_dropout(problem_.dropout, list(seed_port, 1, fe::DataType_t::INT64),
                          list(offset_port, 1, fe::DataType_t::INT64));
    }
    if (problem_.masking == Masking::bias) {
      const int64_t seq = size(2);
      options.set_bias(
          tensor(bias_port, {{size(0), 1, seq, seq}, {seq * seq, seq * seq, seq, 1}}, fe::DataType_t::BFLOAT16));
    } else if (problem_.masking == Masking::segments) {
      options.set_padding_mask(true)
          .set_seq_len_q(list(query_lengths_port, size(0), fe::DataType_t::INT32))
          .set_seq_len_kv(list(key_lengths_port, size(0), fe::DataType_t::INT32));
    }
    return options;
  }

  void describe(Node& node, Port port) const {
    const Layout& layout = problem_.layouts[port];
    node.set_uid(id_of(port)).set_dim(layout.sizes).set_stride(layout.strides);
    node.set_data_type(port == stats_port ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
    if (problem_.masking == Masking::segments) node.set_ragged_offset(offsets_[ragged_index(port)]);
  }

  std::shared_ptr<Node> input(Port port) {
    Node node;
    describe(node, port);
    return graph_.tensor(node);
  }

  std::shared_ptr<Node> tensor(size_t port, const Layout& layout, fe::DataType_t type) {
    return graph_.tensor(
        Node().set_uid(id_of(port)).set_dim(layout.sizes).set_stride(layout.strides).set_data_type(type));
  }

  std::shared_ptr<Node> list(size_t port, int64_t count, fe::DataType_t type) {
    return tensor(port, {{count, 1, 1, 1}, {1, 1, 1, 1}}, type);
  }

  const Problem& problem_;
  Graph& graph_;
  std::vector<std::shared_ptr<Node>> offsets_;
};

using Addresses = std::unordered_map<int64_t, void*>;

Segments add_segments(const In& starts, const Problem& problem, Addresses& addresses) {
  std::array<int64_t, Segments::operands> token_strides{};
  for (size_t i = 0; i < Segments::operands; ++i) token_strides[i] = problem.layouts[i].strides[2];
  const Segments segments = make_segments(starts, token_strides);
  addresses[id_of(query_lengths_port)] = addresses[id_of(key_lengths_port)] = segments.lengths;
  for (size_t i = 0; i < Segments::operands; ++i) addresses[id_of(ragged_ports + i)] = segments.offsets[i];
  return segments;
}

/// `operands` are in the order of their ports. Forward's end with the stats. Gives the segments, if it used any.
std::optional<Segments> run(const AttentionInputs& inputs, const std::vector<In>& operands) {
  static auto& graphs = *new std::map<Problem, std::unique_ptr<Graph>>;
  const auto check_graph = [&](fe::error_t status) {
    if (status.is_good()) return;
    fail("attention: cuDNN failed on q {}, k {} and v {}: {}", operands[q_port].shape, operands[k_port].shape,
         operands[v_port].shape, status.get_message());
  };
  require(operands[q_port].dtype == DType::bf16, "attention: the fused CUDA kernel takes bf16, not {}",
          operands[q_port].dtype);

  const AttentionSpec& spec = inputs.spec;
  Problem problem{.layouts = {},
                  .scale = spec.scale,
                  .causal = spec.causal,
                  .dropout = spec.dropout.probability,
                  .deterministic = settings().deterministic,
                  .masking = masking_for(inputs),
                  .tokens = inputs.q.shape[0] * inputs.q.shape[1]};
  Addresses addresses;
  for (size_t port = 0; port < operands.size(); ++port) {
    const Layout layout = layout_of(operands[port]);
    problem.layouts.push_back(problem.masking == Masking::segments ? as_segments(layout, port) : layout);
    addresses[id_of(port)] = const_cast<std::byte*>(operands[port].bytes);
  }
  if (problem.dropout > 0) {
    AttentionSeed* seed = make_attention_seed(spec.dropout, inputs.step);
    addresses[id_of(seed_port)] = &seed->seed;
    addresses[id_of(offset_port)] = &seed->offset;
  }
  std::optional<Segments> segments;
  if (problem.masking == Masking::segments) segments = add_segments(inputs.starts, problem, addresses);
  if (problem.masking == Masking::bias) addresses[id_of(bias_port)] = make_document_bias(inputs.starts);

  check_dnn(cudnnSetStream(handle(), stream()));
  std::unique_ptr<Graph>& graph = graphs[problem];
  if (!graph) {
    auto made = std::make_unique<Graph>();
    Builder builder(problem, *made);
    if (operands.size() > dy_port) {
      builder.add_backward();
    } else {
      builder.add_forward();
    }
    check_graph(made->build(handle(), {fe::HeurMode_t::A}));
    graph = std::move(made);
  }
  int64_t workspace_bytes = 0;
  check_graph(graph->get_workspace_size(workspace_bytes));
  check_graph(graph->execute(handle(), addresses, workspace_bytes > 0 ? scratch_bytes(workspace_bytes) : nullptr));
  return segments;
}

/// cuDNN shares out its work as it goes, so only the products after it need to know how much time has passed.
void note_duration(const In& q, int64_t work_per_term) {
  multiprocessors_for(static_cast<double>(work_per_term * q.numel() * q.shape[1]));
}

}  // namespace

void attention(AttentionSpec spec, In step, In starts, In q, In k, In v, Out y, Out stats) {
  const AttentionInputs inputs{spec, step, starts, q, k, v};
  note_duration(q, 3);
  const auto segments = run(inputs, {q, k, v, as_input(y), as_input(stats)});
  if (segments) redo_short_documents(*segments, inputs, y);
}

void attention_backward(AttentionSpec spec, In step, In starts, In q, In k, In v, In y, In stats, In dy, Out dq, Out dk,
                        Out dv) {
  const AttentionInputs inputs{spec, step, starts, q, k, v};
  note_duration(q, 9);
  std::optional<Segments> segments;
  if (!hopper::attention_backward(inputs, y, stats, dy, dq, dk, dv)) {
    segments = run(inputs, {q, k, v, y, stats, dy, as_input(dq), as_input(dk), as_input(dv)});
  } else if (starts) {
    segments = make_segments(starts, {});
  }
  if (segments) redo_short_documents(*segments, inputs, y, dy, dq, dk, dv);
}

}  // namespace quern::cuda
