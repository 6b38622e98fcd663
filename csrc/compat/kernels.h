// PyTorch's own kernels, called without the dispatcher.
#pragma once

#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/contiguous_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

// From ATen/native/Resize.h and ATen/autocast_mode.h, which include much of ATen.
namespace at::native {
TORCH_API bool resize_output(const Tensor& output, IntArrayRef shape);
}
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace softnpu::compat {

// These touch only metadata, so they serve any device. as_strided checks against nbytes().
using at::native::_reshape_alias;
using at::native::as_strided_tensorimpl;
using at::native::is_set_to;
using at::native::unfold;
using at::native::view;
using at::native::view_as_complex;
using at::native::view_as_real;

// These do their work by calling empty, empty_strided, copy_, clone or set_ through the dispatcher.
using at::native::_to_copy;
using at::native::contiguous;
using at::native::empty_like;
using at::native::set_tensor_;

// Between CPU tensors. It applies the conjugate and negative bits of both.
using at::native::copy_;

// For an out= argument, with PyTorch's warning if it had elements.
using at::native::resize_output;

// cached_cast returns as it is a tensor that autocast leaves alone, and keeps a leaf's cast.
using at::autocast::cached_cast;
using at::autocast::get_autocast_dtype;

}  // namespace softnpu::compat
