// Gives torch.profiler the device's side of its trace: a kernel for each task. A PyTorch without
// the registry records the host alone.
#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>)

#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include "compat/releases.h"
#include "profiler/recorder.h"

namespace softnpu::profiler {
namespace {

using libkineto::ActivityType;

class KinetoSession final : public libkineto::IActivityProfilerSession {
 public:
  // Kineto may drop a session without stopping it.
  ~KinetoSession() override { KinetoSession::stop(); }

  void start() override {
    profiler::start(Client::kKineto, {.tasks = true});
    running_ = true;
  }

  void stop() override {
    if (std::exchange(running_, false)) {
      recording_ = profiler::stop(Client::kKineto);
    }
  }

  void pushCorrelationId(uint64_t id) override { push_correlation(id); }
  void popCorrelationId() override { pop_correlation(); }
  std::vector<std::string> errors() override { return {}; }

  void processTrace(libkineto::ActivityLogger& logger) override {
    processTrace(logger, [](int32_t) { return nullptr; }, 0, 0);
  }

  void processTrace(libkineto::ActivityLogger& logger,
                    libkineto::getLinkedActivityCallback operator_with_id, int64_t /*start*/,
                    int64_t /*end*/) override {
    buffer_->span = {recording_.start + recording_.to_epoch, recording_.end + recording_.to_epoch,
                     "npu"};
    for (const Work& work : std::exchange(recording_.work, {})) {
      const card::KernelLabel label = card::label_of(work.op, work.route, work.with_scalar);
      const bool is_copy = work.route == card::KernelPath::kTransfer;
      buffer_->emplace_activity(
          buffer_->span, is_copy ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL,
          label.name);
      libkineto::GenericTraceActivity& kernel = *buffer_->activities.back();
      kernel.startTime = work.start + recording_.to_epoch;
      kernel.endTime = work.end + recording_.to_epoch;
      kernel.id = static_cast<int32_t>(work.launcher);
      kernel.linked = operator_with_id(kernel.id);
      kernel.device = work.device;
      kernel.resource = work.stream;
      kernel.addMetadataQuoted("Input Shapes", work.inputs.shapes);
      kernel.addMetadataQuoted("Input Formats", work.inputs.formats);
      logger.handleGenericActivity(kernel);
      streams_.emplace(work.device, work.stream);
    }
  }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }

  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    std::vector<libkineto::ResourceInfo> infos;
    infos.reserve(streams_.size());
    for (const auto& [device, stream] : streams_) {
      infos.push_back(compat::trace_row<libkineto::ResourceInfo>(
          device, stream,
          "npu:" + std::to_string(device) + " stream " + std::to_string(stream) +
              " (SoftNPU: the host's times)"));
    }
    return infos;
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::exchange(buffer_, std::make_unique<libkineto::CpuTraceBuffer>());
  }

 private:
  bool running_ = false;
  Recording recording_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
  std::set<std::pair<int, int>> streams_;
};

class DeviceProfiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return activities_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const std::set<ActivityType>& wanted, const libkineto::Config& /*config*/) override {
    // Kernels alone may mean another device's.
    return wanted.contains(ActivityType::PRIVATEUSE1_RUNTIME) ? std::make_unique<KinetoSession>()
                                                              : nullptr;
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t /*start*/, int64_t /*duration*/, const std::set<ActivityType>& wanted,
      const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "npu";
  std::set<ActivityType> activities_ = {ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY};
};

REGISTER_PRIVATEUSE1_PROFILER(DeviceProfiler);

}  // namespace
}  // namespace softnpu::profiler

#endif
