// How an operator gets a kernel of its own in place of the CPU's. Launch runs it.
//
// A kernel is a plain function with the operator's arguments (int64_t for SymInt). It returns the
// operator's results, or std::optional of them, where nullopt declines the call and leaves it to
// the CPU's kernel. One that declines must have written nothing.
//
//   std::optional<at::Tensor> mm(const at::Tensor& a, const at::Tensor& b);
//   const launch::Kernels kKernels = {launch::on_host<mm>("aten::mm", launch::Tiles::kKept)};
#pragma once

#include <ATen/core/ivalue.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

namespace softnpu::launch {

using Stack = std::vector<c10::IValue>;

enum class Tiles {
  kRemoved,  // every operand is plain
  kKept,     // operands that are only read may be tiled: see is_tiled() and plain() in tensors.h
};

struct Kernel {
  using Boxed = bool (*)(Stack& stack);  // false if it declined

  std::string_view name;  // "aten::add.Tensor"
  Boxed on_device = nullptr;
  Boxed on_host = nullptr;
  Tiles tiles = Tiles::kRemoved;
  // Applies the rules that are this operator's alone. It reads no element.
  void (*check)(const c10::IValue* arguments) = nullptr;
};

// A static one registers its kernels. An operator may have one of each kind.
struct Kernels {
  Kernels(std::initializer_list<Kernel> kernels);
};

// The operator's kernels, null where it has none.
Kernel kernel_for(std::string_view name);

namespace detail {

template <class T>
decltype(auto) unbox(c10::IValue& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return value.toTensor();
  } else if constexpr (std::is_same_v<T, c10::IntArrayRef>) {
    return value.toDimVector();
  } else if constexpr (std::is_same_v<T, c10::OptionalArrayRef<int64_t>>) {
    return std::as_const(value).to<c10::OptionalArray<int64_t>>();
  } else if constexpr (std::is_same_v<T, c10::ArrayRef<at::Tensor>>) {
    return value.toTensorVector();
  } else {
    return std::as_const(value).to<T>();
  }
}

// By value, since the result may be one of the arguments that it replaces.
template <class T>
// NOLINTNEXTLINE(performance-unnecessary-value-param)
bool replace_arguments(Stack& stack, size_t count, T result) {
  if constexpr (requires { result.has_value(); }) {
    return result && replace_arguments(stack, count, *std::move(result));
  } else {
    stack.resize(stack.size() - count);
    if constexpr (requires { std::tuple_size<T>::value; }) {
      std::apply([&](auto&... each) { (stack.emplace_back(std::move(each)), ...); }, result);
    } else {
      stack.emplace_back(std::move(result));
    }
    return true;
  }
}

template <class Result, class... Arguments>
bool call_boxed(Result (*function)(Arguments...), Stack& stack) {
  constexpr size_t kCount = sizeof...(Arguments);
  c10::IValue* arguments = stack.data() + stack.size() - kCount;
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return replace_arguments<std::decay_t<Result>>(
        stack, kCount, function(unbox<std::decay_t<Arguments>>(arguments[I])...));
  }(std::index_sequence_for<Arguments...>());
}

}  // namespace detail

// Sees CPU tensors over the device's bytes. What it allocates with ATen is scratch, and launch
// adopts its results. It may resize what it writes. Return tensors by value, and std::tuple<> for
// no result.
template <auto Function>
Kernel on_host(std::string_view name, Tiles tiles = Tiles::kRemoved) {
  return {name, nullptr, [](Stack& stack) { return detail::call_boxed(Function, stack); }, tiles};
}

// Sees the npu tensors themselves, and returns npu tensors. It is tried first on the aclnn path,
// and spares small operators the cost of relabelling.
template <auto Function>
Kernel on_device(std::string_view name, void (*check)(const c10::IValue*) = nullptr) {
  return {.name = name,
          .on_device = [](Stack& stack) { return detail::call_boxed(Function, stack); },
          .check = check};
}

}  // namespace softnpu::launch
