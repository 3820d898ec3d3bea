// How a module's typed arguments and result become the flat lists that hooks see.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include <quern/core/tensor.h>

namespace quern::nn {

/// Visits a Tensor, those in a vector, optional, array, pair or tuple, and those of any type with a member such as
/// `auto tensors() { return std::tie(inputs, targets); }`. Anything else holds none.
template <class T>
void for_each_tensor(T& value, const auto& visit) {
  if constexpr (std::is_same_v<T, Tensor>) {
    visit(value);
  } else if constexpr (requires { value.tensors(); }) {
    auto members = value.tensors();
    for_each_tensor(members, visit);
  } else if constexpr (requires { typename std::tuple_size<T>::value_type; }) {
    std::apply([&](auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  } else if constexpr (requires { requires std::is_same_v<T, std::optional<typename T::value_type>>; }) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (requires { requires std::is_same_v<T, std::vector<typename T::value_type>>; }) {
    if constexpr (std::is_class_v<typename T::value_type>) {
      for (auto& item : value) for_each_tensor(item, visit);
    }
  }
}

/// Moves the tensors out of `value`, leaving absent ones.
Tensors extract_tensors(auto& value) {
  Tensors tensors;
  for_each_tensor(value, [&](Tensor& tensor) { tensors.push_back(std::exchange(tensor, {})); });
  return tensors;
}

void insert_tensors(auto& value, const Tensors& tensors) {
  size_t next = 0;
  for_each_tensor(value, [&](Tensor& tensor) { tensor = tensors[next++]; });
}

}  // namespace quern::nn
