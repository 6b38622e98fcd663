#include "runtime/context.h"

#include <pthread.h>

#include <atomic>
#include <utility>

#include "compat/autograd_threads.h"
#include "compat/parallel.h"
#include "device/listener.h"
#include "runtime/allocator.h"
#include "runtime/contention.h"
#include "runtime/errors.h"
#include "runtime/launch_context.h"
#include "runtime/runtime.h"
#include "runtime/stream_hook.h"

namespace softnpu::runtime {
namespace {

// The machine is never destroyed: tensors are freed until the process is gone.
std::atomic<Runtime*> created = nullptr;
std::atomic<Runtime*> usable = nullptr;  // null again in a forked child
ForkSafeMutex& creation = *new ForkSafeMutex;
std::atomic<SyncDebugMode> debug_mode = SyncDebugMode::kQuiet;

struct Position {
  c10::DeviceIndex device = 0;
  std::array<int, device::kMaxDevices> streams{};
  std::array<uint64_t, device::kMaxDevices> pools{};
};
constinit thread_local Position position;

Runtime& create_runtime() {
  if (is_in_bad_fork()) {
    device::notify(&device::Listener::used_after_fork);
  }
  TORCH_CHECK(!is_in_bad_fork(),
              "Cannot re-initialize NPU in forked subprocess. To use NPU with multiprocessing, you "
              "must use the 'spawn' start method");
  const c10::DeviceIndex devices = device_count();
  const device::Settings& settings = device::settings();
  auto fresh = std::make_unique<Runtime>(settings, device::read_allocator_config(), devices);
  TORCH_CHECK(devices > 0,
              "No NPU devices are available: see SOFTNPU_DEVICES and ASCEND_RT_VISIBLE_DEVICES, "
              "which takes ascending ids such as 0,2,3",
              error_suffix(ErrorCode::kValue));
  compat::start_autograd_without_device_threads();

  std::unique_lock lock(creation);
  if (created == nullptr) {
    install_scratch_allocator();
    usable = created = fresh.release();
    lock.unlock();
    device::notify(&device::Listener::initialized);
  }
  return *created;
}

[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { usable = nullptr; });

void check_synchronization() {
  constexpr const char* kMessage = "called a synchronizing NPU operation";
  TORCH_CHECK(debug_mode != SyncDebugMode::kError, kMessage, error_suffix(ErrorCode::kUnsupported));
  if (debug_mode == SyncDebugMode::kWarn) {
    warn(kMessage);
  }
}

void run_on_thread_pool(int64_t count, kernels::Cores::Task task, const void* context) {
  watch_for_contention();
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      task(context, index);
    }
  });
}

}  // namespace

Runtime::Runtime(const device::Settings& settings, device::AllocatorConfig config,
                 c10::DeviceIndex devices)
    : devices(devices),
      streams(settings.streams_per_pool),
      memory(settings.memory, settings.chip->series->allocation_padding, std::move(config), streams,
             [] { return device::physical_room(); }) {}

Runtime& instance() {
  Runtime* const existing = usable.load(std::memory_order_acquire);
  return existing != nullptr ? *existing : create_runtime();
}

Runtime& unchecked_instance() { return *created.load(std::memory_order_acquire); }

void ensure_initialized() { instance(); }

bool is_initialized() { return usable != nullptr; }

bool is_in_bad_fork() {
  if (usable != nullptr) {
    return false;
  }
  const std::lock_guard lock(creation);
  return created != usable;
}

c10::DeviceIndex device_count() {
  const Runtime* existing = created;
  return existing != nullptr ? existing->devices
                             : static_cast<c10::DeviceIndex>(device::read_visible_devices().size());
}

c10::DeviceIndex current_device() { return position.device; }

void set_current_device(c10::DeviceIndex checked) { position.device = checked; }

c10::DeviceIndex checked_index(c10::Device device) {
  const c10::DeviceIndex devices = instance().devices;
  TORCH_CHECK(device.is_privateuseone(), "Expected a npu device, but got: ", device,
              error_suffix(ErrorCode::kParameter));
  TORCH_CHECK(device.index() >= -1 && device.index() < devices, "Invalid device id ",
              +device.index(), ": this process sees npu:0 to npu:", devices - 1,
              error_suffix(ErrorCode::kValue));
  return device.has_index() ? device.index() : position.device;
}

device::Place current_place(c10::DeviceIndex device) {
  const Position& here = position;
  const device::StreamId stream{device, here.streams[device]};
  StreamHook* hook = stream_hook;
  const uint64_t captured = hook != nullptr ? hook->pool_of(stream) : 0;
  return {stream, captured != 0 ? captured : here.pools[device]};
}

void set_current_stream(device::StreamId stream) { position.streams[stream.device] = stream.index; }

uint64_t exchange_pool(c10::DeviceIndex device, uint64_t pool) {
  return std::exchange(position.pools[device], pool);
}

PlaceScope::PlaceScope(device::Place place) {
  Position& here = position;
  const int device = place.stream.device;
  outer_ = {{device, std::exchange(here.streams[device], place.stream.index)},
            std::exchange(here.pools[device], place.pool)};
}

PlaceScope::~PlaceScope() {
  Position& here = position;
  here.streams[outer_.stream.device] = outer_.stream.index;
  here.pools[outer_.stream.device] = outer_.pool;
}

c10::Stream to_stream(device::StreamId id) {
  return c10::Stream::unpack3(id.index, static_cast<c10::DeviceIndex>(id.device),
                              c10::kPrivateUse1);
}

device::StreamId checked_stream(c10::Stream stream) {
  const device::StreamId id{checked_index(stream.device()), static_cast<int>(stream.id())};
  TORCH_CHECK(id.index == stream.id() && instance().streams.exists(id),
              "There is no stream with id ", stream.id(), " on ", stream.device(),
              error_suffix(ErrorCode::kValue));
  return id;
}

kernels::Cores cores() {
  assert_outside_formula();
  return {device::settings().isa, at::in_parallel_region() ? 1 : at::get_num_threads(),
          run_on_thread_pool};
}

void synchronize_stream(device::StreamId stream) {
  check_synchronization();
  wait_until_run(stream);
  instance().streams.synchronize(stream);
}

void synchronize_device(c10::DeviceIndex device) {
  check_synchronization();
  wait_until_run(StreamHook::WholeDevice{device});
  device::notify(&device::Listener::awaiting_device, device);
  instance().streams.synchronize_device(device);
}

void synchronize_for_host(c10::DeviceIndex device) {
  synchronize_stream(current_place(device).stream);
}

SyncDebugMode sync_debug_mode() { return debug_mode; }

void set_sync_debug_mode(SyncDebugMode mode) { debug_mode = mode; }

}  // namespace softnpu::runtime
