// What PyTorch's own code asks of an accelerator.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "compat/backend.h"
#include "device/streams.h"
#include "runtime/context.h"
#include "runtime/generator.h"
#include "runtime/pinned.h"
#include "tensor/storage.h"

namespace softnpu::tensor {

namespace {

c10::DeviceIndex checked(c10::DeviceIndex device) {
  return runtime::checked_index({c10::kPrivateUse1, device});
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  // It must never throw. First use reports a bad setting.
  bool isAvailable() const override {
    try {
      return runtime::device_count() > 0;
    } catch (const std::exception&) {
      return true;
    }
  }

  void init() const override { runtime::ensure_initialized(); }

  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return runtime::is_initialized() && device < runtime::device_count();
  }

  c10::DeviceIndex deviceCount() const override { return runtime::device_count(); }

  c10::DeviceIndex getCurrentDevice() const override { return runtime::current_device(); }

  void setCurrentDevice(c10::DeviceIndex device) const override {
    runtime::set_current_device(checked(device));
  }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    const c10::DeviceIndex previous = runtime::current_device();
    setCurrentDevice(device);
    return previous;
  }

  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  // Any host memory can serve any device, so a pointer does not name one.
  c10::Device getDeviceFromPtr(void* /*data*/) const override {
    return {c10::kPrivateUse1, runtime::current_device()};
  }

  bool isPinnedPtr(const void* data) const override { return runtime::is_pinned(data); }

  c10::Allocator* getPinnedMemoryAllocator() const override { return runtime::pinned_allocator(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return runtime::default_generator(checked(device));
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return runtime::new_generator(checked(device));
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

// torch.autograd.profiler times each operator with these. The device's time is the host's.
struct ProfilerClock final : compat::ProfilerClockInterface {
  using Moment = compat::ProfilerMoment;

  void record(c10::DeviceIndex* device, Moment* moment, int64_t* host_time) const override {
    const int64_t now = device::Streams::now();
    if (device != nullptr) {
      *device = runtime::current_device();
    }
    if (host_time != nullptr) {
      *host_time = now;
    }
    *moment = std::make_shared<int64_t>(now);
  }

  float elapsed(const Moment* start, const Moment* end) const override {
    const auto time = [](const Moment* at) { return *static_cast<const int64_t*>(at->get()); };
    return static_cast<float>(time(end) - time(start)) / 1000;
  }

  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override {
    visit(runtime::current_device());
  }
  void synchronize() const override {}
};

[[maybe_unused]] const bool registered = [] {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  compat::set_profiler_clock(new ProfilerClock);
  return true;
}();

}  // namespace
}  // namespace softnpu::tensor
