#include <quern/core/cpu/floats.h>
#include <quern/core/kernels/elementwise.h>

namespace quern::cpu {

template <class Byte>
Floats<Byte>::Floats(const View<Byte>& operand, bool load) : view_(operand) {
  if (!operand || operand.dtype == DType::f32) return;
  copy_.resize(operand.numel());
  const Out floats{reinterpret_cast<std::byte*>(copy_.data()), DType::f32, operand.shape,
                   row_major_strides(operand.shape)};
  if (load) copy({operand.bytes, operand.dtype, operand.shape, operand.strides}, floats);
  view_ = {floats.bytes, floats.dtype, floats.shape, floats.strides};
}

template class Floats<const std::byte>;
template class Floats<std::byte>;

void FloatOutput::store() const {
  if (view().bytes != operand_.bytes) copy(as_input(view()), operand_);
}

}  // namespace quern::cpu
