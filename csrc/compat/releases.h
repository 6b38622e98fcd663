// What differs among the PyTorch releases that SoftNPU builds with.
#pragma once

#include <ATen/cpu/Utils.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/version.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#define SOFTNPU_TORCH (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)

// Each keeps its arguments from that release on: an `override`, or a field that came with it.
#if SOFTNPU_TORCH >= 211
#define SOFTNPU_SINCE_2_11(...) __VA_ARGS__
#else
#define SOFTNPU_SINCE_2_11(...)
#endif
#if SOFTNPU_TORCH >= 212
#define SOFTNPU_SINCE_2_12(...) __VA_ARGS__
#else
#define SOFTNPU_SINCE_2_12(...)
#endif
#if SOFTNPU_TORCH >= 213
#define SOFTNPU_SINCE_2_13(...) __VA_ARGS__
#else
#define SOFTNPU_SINCE_2_13(...)
#endif
#if SOFTNPU_TORCH >= 214
#define SOFTNPU_SINCE_2_14(...) __VA_ARGS__
#else
#define SOFTNPU_SINCE_2_14(...)
#endif

#if SOFTNPU_TORCH >= 212
#include <ATen/core/GraphImplInterface.h>
#else
#include <c10/core/Allocator.h>

// These releases have no torch.accelerator.Graph to register with.
#define REGISTER_GRAPH_IMPL(key, impl)

namespace at {
enum class GraphCaptureMode : int8_t { Default, Global, ThreadLocal, Relaxed };
struct GraphImplArgs {};
struct GraphImplInterface {
  virtual ~GraphImplInterface() = default;
  virtual void capture_begin(c10::MempoolId_t pool, GraphCaptureMode mode) = 0;
  virtual void capture_end() = 0;
  virtual void instantiate() = 0;
  virtual void replay() = 0;
  virtual void reset() = 0;
  virtual c10::MempoolId_t pool() const = 0;
  virtual void enable_debug_mode() = 0;
  virtual void debug_dump(const std::string& path) = 0;
};
}  // namespace at
#endif

namespace softnpu::compat {

// A node of autograd's graph, under the pointer by which this release owns them.
template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](Node* node) { deleteNode(node); });
  }
}

// Kineto's ResourceInfo, whose constructor became fields in another order.
template <class Info>
Info trace_row(int64_t device, int64_t id, const std::string& name) {
  if constexpr (std::is_aggregate_v<Info>) {
    return {.id = id, .sortIndex = id, .deviceId = device, .name = name};
  } else {
    return {device, id, id, name};
  }
}

// By its name in torch.cpu.get_capabilities().
inline bool host_has(const std::string& capability) {
#if SOFTNPU_TORCH >= 211
  const auto all = at::cpu::get_cpu_capabilities();
  const auto found = all.find(capability);
  return found != all.end() && found->second.isBool() && found->second.toBool();
#else
  return (capability == "avx512_bf16" && at::cpu::is_avx512_bf16_supported()) ||
         (capability == "amx_fp16" && at::cpu::is_amx_fp16_supported()) ||
         (capability == "avx512_vnni" && at::cpu::is_avx512_vnni_supported());
#endif
}

}  // namespace softnpu::compat
