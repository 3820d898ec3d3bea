#include <algorithm>
#include <numeric>

#include <quern/core/storage.h>

#include "misuse.h"
#include "numerics.h"

namespace quern::testing {
namespace {

using Floats = std::vector<float>;
using Views = StressedTest;

Tensor counting(const Shape& shape) {
  Floats values(shape.numel());
  std::ranges::iota(values, 0);
  return Tensor::from(values, shape);
}

TEST_F(Views, ShowTheRightElements) {
  const Tensor x = counting({2, 3});
  EXPECT_EQ(raw::transpose(x).values(), (Floats{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(raw::slice(raw::slice(x, -1, 1, 3), 0, 1, 2).values(), (Floats{4, 5}));
  EXPECT_EQ(raw::expand(raw::slice(x, 1, 2, 3), {2, 2, 2}).values(), (Floats{2, 2, 5, 5, 2, 2, 5, 5}));
  EXPECT_EQ(raw::permute(counting({2, 2, 2}), {2, 0, 1}).values(), (Floats{0, 2, 4, 6, 1, 3, 5, 7}));
  EXPECT_EQ(raw::reshape(x, {-1, 2}).shape(), (Shape{3, 2}));
  EXPECT_EQ(raw::as_rows(counting({2, 3, 4})).shape(), (Shape{6, 4}));
}

TEST_F(Views, ShareTheirElementsUnlikeClones) {
  const Tensor x = counting({2, 3});
  const Tensor copy = raw::clone(x);
  raw::fill(raw::slice(raw::transpose(x), 0, 1, 2), -1);
  raw::copy(Tensor::full({}, 9, DType::i32), raw::slice(raw::reshape(x, {6}), 0, 5, 6));
  EXPECT_EQ(x.values(), (Floats{0, -1, 2, 3, -1, 9}));
  EXPECT_TRUE(identical(copy, counting({2, 3})));
}

TEST_F(Views, ReshapeKeepsTheOrderOfAnyLayoutAndCopiesOnlyIfItMust) {
  const Tensor cube = counting({2, 3, 4});
  const Tensor padded = raw::slice(counting({2, 3, 8}), 2, 2, 6);
  const Tensors layouts{cube,
                        padded,
                        raw::permute(cube, {2, 0, 1}),
                        raw::permute(cube, {1, 0, 2}),
                        raw::expand(counting({3, 1}), {2, 3, 4}),
                        raw::expand(counting({4}), {6, 1, 4}),
                        raw::slice(counting({6, 4, 2}), 2, 1, 2)};
  for (const Tensor& x : layouts) {
    for (const Shape& shape : {Shape{24}, {6, 4}, {4, 6}, {2, 12}, {3, 2, 2, 2}, {1, 6, 1, 4, 1}, {2, 2, 6}}) {
      EXPECT_EQ(raw::reshape(x, shape).values(), x.values()) << fmt::format("{} as {}", x.strides(), shape);
    }
  }
  EXPECT_EQ(raw::reshape(padded, {3, 2, 2, 2}).storage(), padded.storage());
  EXPECT_NE(raw::reshape(padded, {2, 12}).storage(), padded.storage());
}

TEST_F(Views, JoinOnlyWhatLiesInOrderInOneBuffer) {
  const Tensor x = counting({5, 2});
  const auto rows = [&](int64_t begin, int64_t end) { return raw::slice(x, 0, begin, end); };
  EXPECT_TRUE(identical(raw::join(Tensors{rows(1, 2), rows(2, 4)}), rows(1, 4)));
  EXPECT_FALSE(raw::join(Tensors{rows(0, 1), rows(2, 4)}));
  EXPECT_FALSE(raw::join(Tensors{rows(2, 4), rows(1, 2)}));
  EXPECT_FALSE(raw::join(Tensors{counting({64}), counting({64})}));
  EXPECT_EQ(raw::join_spaced(Tensors{rows(0, 1), rows(2, 3), rows(4, 5)}).values(), (Floats{0, 1, 4, 5, 8, 9}));
  EXPECT_FALSE(raw::join_spaced(Tensors{rows(0, 1), rows(2, 3), rows(3, 4)}));
}

TEST_F(Views, FollowTheirStorageWhenItIsBoundElsewhere) {
  const auto storage = std::make_shared<Storage>(default_device(), "w is not gathered");
  const Tensor view = raw::transpose({storage, DType::f32, {2, 2}, {2, 1}, 0});
  storage->bind(counting({4}));
  EXPECT_EQ(view.values(), (Floats{0, 2, 1, 3}));
  storage->unbind();
  EXPECT_TRUE(fails_with("w is not gathered", [&] { view.values(); }));
  storage->bind(raw::slice(counting({8}), 0, 4, 8));
  EXPECT_EQ(view.values(), (Floats{4, 6, 5, 7}));
  EXPECT_EQ(storage->version(), 0);
}

TEST_F(Views, MayBeEmpty) {
  const Tensor none = raw::slice(counting({2, 3}), 1, 3, 3);
  raw::fill(none, 1);
  EXPECT_TRUE(raw::clone(raw::transpose(none)).values().empty());
  EXPECT_EQ(raw::reshape(none, {0, 5}).shape(), (Shape{0, 5}));
  EXPECT_TRUE(Tensor::from({}, {0, 4}).values().empty());
}

TEST_F(Views, KeepEveryBitOnTheWayToTheDeviceAndBack) {
  const std::vector<int32_t> ids{INT32_MIN, -1, (1 << 24) + 1, INT32_MAX};
  const Tensor x = raw::move_to(Tensor::from_ints(ids, {2, 2}, Device::cpu), default_device());
  EXPECT_EQ(raw::transpose(raw::clone(raw::transpose(x))).ints(), ids);
  EXPECT_EQ(Tensor::full({}, 1 + 0x1p-7, DType::bf16).bytes(), (std::vector{std::byte{0x81}, std::byte{0x3f}}));
}

TEST_F(Views, TotalsStayExactPastWhatAFloatHolds) {
  const Tensor total = Tensor::from_ints({1 << 30, 5, 6, 7}, {2, 2});
  raw::add_to(total, Tensor::full({}, 1, DType::i32));
  raw::add_to(raw::transpose(total), Tensor::from_ints({2, 10, 0, 0}, {2, 2}));
  EXPECT_EQ(total.ints(), (std::vector{(1 << 30) + 3, 6, 17, 8}));
  EXPECT_TRUE(fails_with("add_to: f32[] cannot be added exactly", [&] { raw::add_to(total, Tensor::zeros({})); }));
  EXPECT_TRUE(fails_with("add_to: shapes [3] and [2, 2]", [&] { raw::add_to(total, Tensor::zeros({3})); }));
}

TEST_F(Views, MisuseIsAnErrorThatNamesTheValues) {
  const Tensor x = counting({2, 3});
  expect_refused({
      {"f32[2, 3] cannot take shape [4, -1]", [&] { raw::reshape(x, {4, -1}); }},
      {"cannot take shape [-2, -3]", [&] { raw::reshape(x, {-2, -3}); }},
      {"[2, 4) is outside dimension 1", [&] { raw::slice(x, 1, 2, 4); }},
      {"[-1, 1) is outside", [&] { raw::slice(x, 0, -1, 1); }},
      {"shape [2, 3] has no dimension -3", [&] { raw::transpose(x, 0, -3); }},
      {"[0, 0] is no order", [&] { raw::permute(x, {0, 0}); }},
      {"[2, 3] and [2, 4] do not broadcast", [&] { raw::expand(x, {2, 4}); }},
      {"copy: f32[2, 3] does not broadcast to f32[3]", [&] { raw::copy(x, counting({3})); }},
      {"fill: f32[4, 2, 3] is a broadcast view", [&] { raw::fill(raw::expand(x, {4, 2, 3}), 1); }},
      {"fill: i32[2] cannot hold 1e+20", [] { Tensor::full({2}, 1e20, DType::i32); }},
      {"fill: e4m3[2] is FP8", [] { Tensor::zeros({2}, DType::e4m3); }},
      {"copy: e5m2[2, 3] is FP8", [&] { raw::cast(x, DType::e5m2); }},
      {"copy: e4m3[2] is FP8", [] { Tensor::empty({2}, DType::e4m3).values(); }},
      {"add_to: e4m3[3] is FP8", [&] { raw::add_to(x, Tensor::empty({3}, DType::e4m3)); }},
      {"f32[2, 3] is not a single value", [&] { x.item(); }},
      {"3 values cannot fill a tensor of shape [2, 2]", [] { Tensor::from({1, 2, 3}, {2, 2}); }},
      {"cannot have shape [2, -1]", [] { Tensor::empty({2, -1}); }},
      {"cannot have shape", [] { Tensor::empty({int64_t{1} << 32, int64_t{1} << 32}); }},
      {"at most 6 dimensions", [] { Tensor::empty({1, 1, 1, 1, 1, 1, 1}); }},
      {"an absent tensor was used", [] { Tensor().values(); }},
  });
  EXPECT_TRUE(identical(x, counting({2, 3})));
}

TEST_F(Views, AMatrixCanBeSetToItsOwnTranspose) {
  const Tensor x = counting({5, 5});
  raw::copy(raw::transpose(x), x);
  EXPECT_EQ(x.values(), raw::transpose(counting({5, 5})).values());
}

TEST_F(Views, ThatOverlapAreReadBeforeTheyAreWritten) {
  const auto part = [](const Tensor& x, int64_t begin) { return raw::slice(x, 0, begin, begin + 4); };
  const Tensor shifted = counting({5});
  raw::copy(part(shifted, 0), part(shifted, 1));
  EXPECT_EQ(shifted.values(), (Floats{0, 0, 1, 2, 3}));
  const Tensor summed = counting({5});
  raw::add_to(part(summed, 1), part(summed, 0));
  EXPECT_EQ(summed.values(), (Floats{0, 1, 3, 5, 7}));
}

TEST_F(Views, OneLaunchCannotMixDevices) {
  if (!on_gpu()) GTEST_SKIP() << "needs two devices";
  EXPECT_TRUE(fails_with("unlike the other tensors",
                         [] { raw::copy(Tensor::zeros({2}, DType::f32, Device::cpu), counting({2})); }));
}

}  // namespace
}  // namespace quern::testing
