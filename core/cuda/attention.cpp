// cuDNN's flash attention. Scores and probabilities never reach memory, and q, k, v and their gradients are used where
// they lie in the packed projection. This file is slow to compile, so it holds nothing else.
#include <map>
#include <memory>
#include <tuple>
#include <unordered_map>
#include <vector>

#include <cudnn_frontend.h>

#include <quern/core/cuda/attention_seed.h>
#include <quern/core/cuda/context.h>
#include <quern/core/kernels/attention.h>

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
  offset_port
};

int64_t id_of(size_t port) { return static_cast<int64_t>(port) + 1; }

void check_dnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) fail("attention: cuDNN failed: {}", cudnnGetErrorString(status));
}

/// Never destroyed, like the graphs, because CUDA may shut down before static objects do.
cudnnHandle_t handle() {
  static const auto instance = [] {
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

struct Problem {
  std::vector<Layout> layouts;  ///< by port
  float scale;
  bool causal;
  float dropout;
  bool deterministic;

  auto operator<=>(const Problem&) const = default;
};

class Builder {
 public:
  Builder(const Problem& problem, Graph& graph) : problem_(problem), graph_(graph) {
    graph_.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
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
    const auto [dq, dk, dv] = graph_.sdpa_backward(input(q_port), input(k_port), input(v_port), input(y_port),
                                                   input(dy_port), input(stats_port), options);
    describe(dq->set_output(true), dq_port);
    describe(dk->set_output(true), dk_port);
    describe(dv->set_output(true), dv_port);
  }

 private:
  template <class Options>
  Options common_options() {
    Options options;
    options.set_name("attention").set_attn_scale(problem_.scale).set_causal_mask(problem_.causal);
    if (problem_.dropout > 0) options.set_dropout(problem_.dropout, scalar(seed_port), scalar(offset_port));
    return options;
  }

  void describe(Node& node, Port port) const {
    const Layout& layout = problem_.layouts[port];
    node.set_uid(id_of(port)).set_dim(layout.sizes).set_stride(layout.strides);
    node.set_data_type(port == stats_port ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
  }

  std::shared_ptr<Node> input(Port port) {
    Node node;
    describe(node, port);
    return graph_.tensor(node);
  }

  std::shared_ptr<Node> scalar(Port port) {
    return graph_.tensor(Node()
                             .set_uid(id_of(port))
                             .set_dim({1, 1, 1, 1})
                             .set_stride({1, 1, 1, 1})
                             .set_data_type(fe::DataType_t::INT64));
  }

  const Problem& problem_;
  Graph& graph_;
};

/// `operands` are in the order of their ports. Forward's end with the stats.
void run(const AttentionSpec& spec, const In& step, const std::vector<In>& operands) {
  static auto& graphs = *new std::map<Problem, std::unique_ptr<Graph>>;
  const auto check_graph = [&](fe::error_t status) {
    if (status.is_good()) return;
    fail("attention: cuDNN failed on q {}, k {} and v {}: {}", operands[q_port].shape, operands[k_port].shape,
         operands[v_port].shape, status.get_message());
  };
  require(operands[q_port].dtype == DType::bf16, "attention: the fused CUDA kernel takes bf16, not {}",
          operands[q_port].dtype);

  Problem problem{{}, spec.scale, spec.causal, spec.dropout.probability, settings().deterministic};
  std::unordered_map<int64_t, void*> addresses;
  for (size_t port = 0; port < operands.size(); ++port) {
    problem.layouts.push_back(layout_of(operands[port]));
    addresses[id_of(port)] = const_cast<std::byte*>(operands[port].bytes);
  }
  if (problem.dropout > 0) {
    AttentionSeed* seed = make_attention_seed(spec.dropout, step);
    addresses[id_of(seed_port)] = &seed->seed;
    addresses[id_of(offset_port)] = &seed->offset;
  }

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
}

}  // namespace

void attention(AttentionSpec spec, In step, In q, In k, In v, Out y, Out stats) {
  run(spec, step, {q, k, v, as_input(y), as_input(stats)});
}

void attention_backward(AttentionSpec spec, In step, In q, In k, In v, In y, In stats, In dy, Out dq, Out dk, Out dv) {
  run(spec, step, {q, k, v, y, stats, dy, as_input(dq), as_input(dk), as_input(dv)});
}

}  // namespace quern::cuda
