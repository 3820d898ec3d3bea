#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

class ModelledChannel final : public Channel {
 public:
  using Channel::Channel;

  std::vector<std::string> share(const std::string& text) override { return std::vector(size(), text); }
  uint32_t vote(uint32_t flags) override { return flags; }
  void nudge(int /*rank*/) override {}
  std::optional<int> nudged_by() override { return std::nullopt; }
};

class ModelledTransport final : public Transport {
 public:
  explicit ModelledTransport(const LinkModel& link) : link_(link) {}

 private:
  std::unique_ptr<Channel> open(std::string_view /*name*/) override {
    return std::make_unique<ModelledChannel>(rank, size);
  }

  std::unique_ptr<Communicator> connect(const std::vector<int>& members, int position, Stream stream) override {
    return make_modelled_communicator(position, static_cast<int>(members.size()), stream, link_);
  }

  LinkModel link_;
};

}  // namespace

std::shared_ptr<Transport> make_modelled_transport(const LinkModel& link) {
  return std::make_shared<ModelledTransport>(link);
}

}  // namespace quern::dist
