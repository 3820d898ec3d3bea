#include <quern/trainers/assembly.h>
#include <quern/trainers/config/registry.h>

#include "../scratch_folder.h"
#include "compare.h"

namespace quern::trainers {
namespace {

using quern::testing::fails_with;
using ::testing::HasSubstr;

class RegistryTest : public InScratchFolder {
 protected:
  /// What the model was last made from.
  static inline ModelKeys made_from;

  static std::unique_ptr<nn::Chain> make_nothing(const ModelKeys& keys) {
    made_from = keys;
    return nullptr;
  }

  RegistryTest() {
    if (!registered_models().contains("mill")) register_model("mill", {{{"eps", 0.5}, {"norm", "rms"}}, make_nothing});
  }
};

TEST_F(RegistryTest, RefusesANameOrAKeyThatIsTakenOrCannotBeWritten) {
  const auto registering = [](const char* name, const char* key) {
    return [=] { register_model(name, {{{key, 1}}, make_nothing}); };
  };
  EXPECT_TRUE(fails_with("llama is one of Quern's families", registering("llama", "width")));
  EXPECT_TRUE(fails_with("mill is registered twice", registering("mill", "width")));
  EXPECT_TRUE(fails_with("model.freeze, which is train's", registering("other", "freeze")));
  EXPECT_TRUE(fails_with("model.model_type, which is train's", registering("other", "model_type")));
  EXPECT_TRUE(fails_with("must be one word", registering("other", "gate.width")));
}

TEST_F(RegistryTest, AKeyMayShareItsNameWithOneOfAnotherSection) {
  load({"model.model_type=mill", "model.eps=2"}).model.registered();
  EXPECT_EQ(made_from.get<double>("eps"), 2);
  EXPECT_THAT(loading({"model.eps=2"}), refused_with("mean optimizer.eps?"));
}

TEST_F(RegistryTest, TextStaysTextAlsoInTheResolvedConfig) {
  for (const std::string text : {"off", "007", "1e3"}) {
    load({}, to_yaml(load({"model.model_type=mill", "model.norm=" + text}))).model.registered();
    EXPECT_EQ(made_from.get<std::string>("norm"), text);
  }
}

TEST_F(RegistryTest, TheHelpAndAMisspeltTypeNameTheRegisteredModel) {
  EXPECT_THAT(config_help(), HasSubstr("with model_type: mill\n    model.eps (default: 0.5)\n"));
  EXPECT_THAT(loading({"model.model_type=mil"}), refused_with("llama", ", mill"));
}

TEST_F(RegistryTest, RefusesWhatItCannotHonour) {
  EXPECT_THAT(loading({"model.model_type=mill", "model.z_loss_coef=1"}), refused_with("its own routers"));
  EXPECT_THAT(loading({"model.model_type=mill", "data.train=a.bin"}), refused_with("vocab_size is 0"));
  write("mill.json", R"({"model_type": "mill", "epss": 1})");
  EXPECT_THAT(loading({"model.model_type=mill", "model.config=mill.json"}), refused_with("mill.json:1: epss is not"));
  EXPECT_TRUE(fails_with("null pointer", [] { build_model(load({"model.model_type=mill"})); }));
}

}  // namespace
}  // namespace quern::trainers
