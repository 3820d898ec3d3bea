// Times one rank of a job of many, over a modelled link and over one that costs nothing. Every figure is modelled.
#include <chrono>
#include <limits>
#include <set>

#include <CLI/CLI.hpp>

#include <quern/autograd/experts.h>
#include <quern/autograd/random.h>
#include <quern/nn/moe/experts.h>
#include <quern/nn/moe/router.h>
#include <quern/trainers/failure.h>
#include <quern/trainers/metrics/timeline.h>
#include <quern/trainers/trainer.h>

namespace quern {
namespace {

struct Options {
  std::vector<std::string> words;
  int ranks = 8;
  int64_t steps = 3;
  dist::LinkModel link;
  std::string trace;
};

/// What one rank's dispatches send, padding included, against a row for each token and remote rank that it needs.
struct Traffic {
  double sent = 0;
  double needed = 0;
};

double needed_rows(const Tensor& chosen, int64_t experts_per_rank) {
  const std::vector<int32_t> ids = chosen.ints();
  std::set<std::pair<int64_t, int64_t>> visits;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] >= experts_per_rank) visits.emplace(i / chosen.size(1), ids[i] / experts_per_rank);
  }
  return static_cast<double>(visits.size());
}

/// Routers keep working, but their choice is replaced by one that is uniformly random.
void route_evenly(trainers::Trainer& trainer, Traffic& traffic) {
  const nn::DecoderConfig& model = trainer.config().model.decoder;
  const int64_t ep = trainer.config().parallelism.ep;
  const int64_t tokens = trainer.samples() / trainer.microbatches() * trainer.config().data.seq_len;
  for (nn::ModuleBase* module : trainer.model().modules()) {
    if (const auto* router = dynamic_cast<nn::Router*>(module)) {
      const Tensor chosen = top_k(rand({tokens, model.experts}), router->options().k);
      traffic.needed = needed_rows(chosen, model.experts / ep) *
                       static_cast<double>(model.width * size_of(trainer.layout().dtype()));
      module->add_hooks({.post_forward = [chosen](nn::Call& call) { call.outputs[0] = chosen; }, .capturable = true});
    } else if (dynamic_cast<nn::Experts*>(module) != nullptr) {
      const auto count = [&traffic, ep](nn::Call& call) {
        traffic.sent = 0;
        for (const Tensor& x : call.inputs)
          traffic.sent += static_cast<double>(x.byte_count() * (ep - 1)) / static_cast<double>(ep);
      };
      module->add_hooks({.pre_forward = count, .capturable = true});
    }
  }
}

double step_ms(const Options& options, const dist::LinkModel& link, bool overlap, const char* label) {
  std::vector<std::string> words = options.words;
  words.push_back(fmt::format("parallelism.overlap={}", overlap));
  trainers::Setup setup = trainers::check_setup(words, dist::modelled_world(0, options.ranks, link, Device::cpu));
  const Device device = trainers::Trainer::join(setup.config).device();
  trainers::Trainer trainer(std::move(setup), dist::modelled_world(0, options.ranks, link, device));
  Traffic traffic;
  route_evenly(trainer, traffic);

  int64_t step = 0;
  const auto run = [&](int64_t count) {
    for (int64_t i = 0; i < count; ++i) trainer.step(++step);
    synchronize();
    return std::chrono::steady_clock::now();
  };
  const auto start = run(2);
  const double ms = std::chrono::duration<double, std::milli>(run(options.steps) - start).count() /
                    static_cast<double>(options.steps);
  const auto tokens = static_cast<double>(trainer.samples() * trainer.config().data.seq_len);
  fmt::print("{:28} {:9.1f} ms a step {:9.0f} tok/s a rank", label, ms, 1e3 * tokens / ms);
  fmt::print("{}\n", traffic.needed > 0
                         ? fmt::format("   dispatch sends {:.3f} times what it needs", traffic.sent / traffic.needed)
                         : "");

  if (!options.trace.empty() && overlap && link.latency_us > 0) {
    const trainers::Timeline timeline(trainer.model(), device);
    run(1);
    timeline.write(options.trace, 0);
  }
  return ms;
}

void compare(const Options& options) {
  const dist::LinkModel free_link{std::numeric_limits<double>::infinity(), 0, 0};
  const double linked = step_ms(options, options.link, true, "modelled link");
  const double added = linked - step_ms(options, free_link, true, "free link");
  if (trainers::check_setup(options.words, dist::modelled_world(0, options.ranks, {}, Device::cpu))
          .config.parallelism.ep == 1)
    return;
  const double serial = step_ms(options, options.link, false, "modelled link, no overlap");
  const double added_serially = serial - step_ms(options, free_link, false, "free link, no overlap");
  fmt::print("the link adds {:.1f} ms with overlap and {:.1f} ms without: {:.1f}% is hidden (modelled)\n", added,
             added_serially, 100 * (1 - added / added_serially));
}

}  // namespace
}  // namespace quern

int main(int argc, char** argv) {
  return quern::trainers::exit_status_of([&](const quern::dist::World& /*world*/) {
    quern::Options options;
    CLI::App app("Plays rank 0 of a job whose link is modelled.");
    app.option_defaults()->always_capture_default();
    app.add_option("CONFIG", options.words, "Config files and overrides for the whole job");
    app.add_option("--ranks", options.ranks);
    app.add_option("--steps", options.steps, "To time, after two more");
    app.add_option("--bytes-per-second", options.link.bytes_per_second);
    app.add_option("--latency-us", options.link.latency_us);
    app.add_option("--multiprocessors", options.link.multiprocessors, "That a collective holds");
    app.add_option("--trace", options.trace, "A file for a Perfetto timeline of one step");
    try {
      app.parse(argc, argv);
      quern::compare(options);
    } catch (const CLI::Success& help) {
      app.exit(help);
    }
  });
}
