// Loads the device at the moment that PyTorch first reads the string "npu" as a device.
//
// PyTorch has no hook for a name that it does not know, and registering the name in advance would
// make npu the accelerator of every program. So this small library is loaded ahead of PyTorch's,
// and interposes c10::Device's constructor from a string. It links neither PyTorch nor the C++
// library, since it must not decide which copy of those the process gets.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <string>

// c10::Device::Device(const std::string&)
#define SOFTNPU_CONSTRUCTOR \
  "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"

namespace {

using Constructor = void (*)(void* device, const std::string& text);
using Listener = bool (*)();  // returns whether to call it again

constinit Constructor pytorchs_constructor = nullptr;
constinit std::atomic<Listener> listener = nullptr;

bool names_npu(const char* text) {
  return std::strcmp(text, "npu") == 0 || std::strncmp(text, "npu:", 4) == 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Returns 0 if `libc10` has no such constructor. This library must then stay out of global scope.
int softnpu_listen(const char* libc10, Listener on_npu) {
  if (void* library = dlopen(libc10, RTLD_LAZY)) {
    pytorchs_constructor = reinterpret_cast<Constructor>(dlsym(library, SOFTNPU_CONSTRUCTOR));
  }
  listener = on_npu;
  return pytorchs_constructor != nullptr ? 1 : 0;
}

void construct_device(void* device, const std::string& text) asm(SOFTNPU_CONSTRUCTOR);

void construct_device(void* device, const std::string& text) {
  if (const Listener on_npu = listener; on_npu != nullptr && names_npu(text.c_str()) && !on_npu()) {
    listener = nullptr;
  }
  pytorchs_constructor(device, text);
}
}
#pragma GCC visibility pop
