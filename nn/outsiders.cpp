#include <quern/nn/outsiders.h>

namespace quern::nn {

Outsiders*& Outsiders::watching() {
  static Outsiders* current = nullptr;  // shared by a pair's two threads, which take turns
  return current;
}

std::vector<ModuleBase*> Outsiders::modules() const {
  std::vector<ModuleBase*> all;
  for (const auto& root : roots_) {
    if (root.is_alive()) all.append_range(root->modules());
  }
  return all;
}

void Outsiders::note_call(ModuleBase& module) {
  if (watching() == nullptr) return;
  ModuleBase* root = &module;
  while (root->parent() != nullptr) root = root->parent();
  if (root == watching()->model_) return;
  auto& roots = watching()->roots_;
  std::erase_if(roots, [&](const auto& known) { return !known.is_alive() || &*known == root; });
  roots.emplace_back(*root, "a module");
}

}  // namespace quern::nn
