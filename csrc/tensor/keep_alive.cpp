#include "tensor/keep_alive.h"

#include "runtime/runtime.h"

namespace softnpu::tensor {
namespace {

struct Hold {
  c10::Storage owner;
  void* pinned;
};

void let_go(void* context) {
  const std::unique_ptr<Hold> hold(static_cast<Hold*>(context));
  runtime::unchecked_instance().memory.unpin(hold->pinned);
}

}  // namespace

void keep_alive(const c10::Storage& alias, const c10::Storage& owner) {
  void* data = const_cast<void*>(owner.data());
  device::Memory& memory = runtime::unchecked_instance().memory;
  if (data == nullptr || data != alias.data() || !memory.find(data)) {
    return;
  }
  auto hold = std::make_unique<Hold>(Hold{owner, data});
  memory.pin(data);
  alias.set_data_ptr_noswap({data, hold.release(), let_go, alias.device()});
}

}  // namespace softnpu::tensor
