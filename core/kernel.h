#pragma once

#include <tuple>
#include <type_traits>

#include <quern/build_options.h>
#include <quern/core/launch.h>

namespace quern {

/// What the caller passes for a kernel's parameter. A bundle of views, such as Operand, has a `map`.
template <class Param>
struct ArgumentFor : std::type_identity<Param> {};
template <class Byte>
struct ArgumentFor<View<Byte>> : std::type_identity<Tensor> {};
template <template <class> class Bundle, class Byte>
struct ArgumentFor<Bundle<View<Byte>>> : std::type_identity<Bundle<Tensor>> {};

/// One function for each backend, called as one. The caller passes tensors where the functions take In and Out,
/// and each is declared to the door accordingly. An absent tensor arrives as a false view. If every Out is empty or
/// absent, nothing runs. The CPU runs a kernel later, so what a pointer among its arguments points to must last.
template <class... Params>
class Kernel {
  static_assert(!(std::is_reference_v<Params> || ...), "a kernel runs after its call, so it takes all by value");

  template <class P>
  using Argument = ArgumentFor<P>::type;

 public:
  using Function = void (*)(Params...);

  constexpr Kernel(const char* name, void (*cpu)(Params...), std::type_identity_t<Function> cuda = nullptr)
      : name_(name), cpu_(cpu), cuda_(cuda) {}

  /// The same kernel, which errors and traces call by the name of the op that it serves.
  constexpr Kernel as(const char* name) const { return {name, cpu_, cuda_}; }

  void operator()(const Argument<Params>&... arguments) const {
    Launch launch(name_);
    std::tuple<Params...> bound{bind<Params>(launch, arguments)...};
    if (!launch.has_work()) return;
    const Function function = launch.device() == Device::cpu ? cpu_ : cuda_;
    require(function != nullptr, "{} has no CUDA kernel", name_);
    launch.submit([function, bound] { std::apply(function, bound); });
  }

 private:
  template <class P>
  static P bind(Launch& launch, const Argument<P>& argument) {
    if constexpr (std::is_same_v<P, In>) {
      return launch.read(argument);
    } else if constexpr (std::is_same_v<P, Out>) {
      return launch.write(argument);
    } else if constexpr (std::is_same_v<P, Argument<P>>) {
      return argument;
    } else {
      return argument.map([&](const Tensor& member) { return bind<typename P::Member>(launch, member); });
    }
  }

  const char* name_;
  Function cpu_;
  Function cuda_;
};

}  // namespace quern

#if QUERN_WITH_CUDA
#define QUERN_IF_CUDA(function) function
#else
#define QUERN_IF_CUDA(function) nullptr
#endif

/// Declares `cpu::name` and `cuda::name`, for the backends to define, and `kernels::name`, for ops to call.
#define QUERN_KERNEL(name, ...)                                                       \
  namespace cpu {                                                                     \
  void name(__VA_ARGS__);                                                             \
  }                                                                                   \
  namespace cuda {                                                                    \
  void name(__VA_ARGS__);                                                             \
  }                                                                                   \
  namespace kernels {                                                                 \
  inline constexpr ::quern::Kernel name{#name, cpu::name, QUERN_IF_CUDA(cuda::name)}; \
  }
