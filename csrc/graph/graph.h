// The graph behind torch.npu.NPUGraph and torch.accelerator.Graph.
#pragma once

#include <mutex>

#include "compat/releases.h"
#include "graph/scheduler.h"

namespace softnpu::graph {

// Writes a program's steps to a file. The bindings set it.
using DumpWriter = void (*)(const Program& program, const std::string& path);
void set_dump_writer(DumpWriter writer);

class Graph final : public at::GraphImplInterface {
 public:
  explicit Graph(const at::GraphImplArgs& /*arguments*/ = {}) {}
  ~Graph() override;

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) override;
  // If it throws, the capture is over and the graph is as new.
  void capture_end() override;
  void replay() override;
  void reset() override;
  c10::MempoolId_t pool() const override;
  void debug_dump(const std::string& path) override;

  // A graph is ready, and can be dumped, as soon as it is captured.
  void instantiate() override { program("instantiate"); }
  void enable_debug_mode() override {}

 private:
  std::shared_ptr<const Program> program(const char* call) const;
  void replace_program(std::shared_ptr<const Program> program);

  std::shared_ptr<Pool> pool_;
  std::shared_ptr<Capture> capture_;
  mutable std::mutex mutex_;  // one thread may reset the program while another replays it
  std::shared_ptr<const Program> program_;
};

}  // namespace softnpu::graph
