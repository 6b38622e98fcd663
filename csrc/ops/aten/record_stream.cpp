// It touches no bytes, so it does not pass through launch.
#include <torch/library.h>

#include "runtime/allocator.h"

namespace softnpu::ops {
namespace {

void record_stream(at::Tensor& self, c10::Stream stream) {
  runtime::record_stream(self.storage().data_ptr(), stream);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("record_stream", record_stream); }

}  // namespace
}  // namespace softnpu::ops
