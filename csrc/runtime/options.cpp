#include "runtime/options.h"

#include <atomic>
#include <cstdlib>

#include "device/settings.h"
#include "runtime/errors.h"

namespace softnpu::runtime {
namespace {

enum class Switch : uint8_t { kUnset, kOff, kOn };

const card::Series& series() { return *device::settings().chip->series; }

std::atomic<Switch> jit_switch;
std::atomic<Switch> internal_format_switch;
std::atomic<bool> mm_bmm_nd = true;
std::atomic<bool> fill_asked_for = false;
std::array<std::atomic<bool>, 2> hf32 = {/*conv*/ true, /*matmul*/ false};

void set(std::atomic<Switch>& option, bool on, const char* name) {
  if (on && !series().has_aclop) {
    warn(c10::str(name, "=True is not supported on ", device::settings().chip->name,
                  ", and stays False."));
    return;
  }
  option = on ? Switch::kOn : Switch::kOff;
}

}  // namespace

bool jit_compile_on(const card::Series& series) {
  const Switch state = jit_switch.load(std::memory_order_relaxed);
  return state == Switch::kUnset ? series.jit_compile : state == Switch::kOn && series.has_aclop;
}

bool jit_compile() { return jit_compile_on(series()); }

void set_jit_compile(bool on) { set(jit_switch, on, "jit_compile"); }

std::optional<bool> internal_format() {
  const Switch state = internal_format_switch;
  return state == Switch::kUnset ? series().allow_internal_format : state == Switch::kOn;
}

void set_internal_format(std::optional<bool> allowed) {
  if (allowed) {
    set(internal_format_switch, *allowed, "allow_internal_format");
  } else {
    internal_format_switch = Switch::kUnset;
  }
}

bool mm_bmm_format_nd() { return mm_bmm_nd; }
void set_mm_bmm_format_nd(bool plain) { mm_bmm_nd = plain; }

bool allow_hf32(Hf32 kind) { return hf32.at(static_cast<size_t>(kind)); }
void set_allow_hf32(Hf32 kind, bool allowed) { hf32.at(static_cast<size_t>(kind)) = allowed; }

bool fills_empty() { return fill_asked_for; }
void set_fills_empty(bool fills) { fill_asked_for = fills; }

bool combines_views(bool needed) {
  if (!needed) {
    return false;
  }
  static const bool enabled =
      std::strtol(std::string(device::read_variable("COMBINED_ENABLE")).c_str(), nullptr, 10) != 0;
  return enabled;
}

layout::Format fitted_format(layout::Format format, c10::IntArrayRef sizes) {
  if (format == layout::Format::kFractalNZ && sizes.size() < 2) {
    warn_once("nz-rank", c10::str("FRACTAL_NZ needs at least 2 dimensions, so a tensor of sizes ",
                                  sizes, " is stored as ND."));
  }
  return layout::fit(format, sizes);
}

layout::Format allowed_format(layout::Format format, c10::IntArrayRef sizes, Request request) {
  const std::optional<bool> allowed = internal_format();
  if (allowed.value_or(request == Request::kExplicit)) {
    return fitted_format(format, sizes);
  }
  const layout::Format fitted = layout::fit(format, sizes);
  if (!layout::is_tiled(fitted)) {
    return fitted;
  }
  if (allowed.has_value()) {
    warn_once("internal-format",
              c10::str("With allow_internal_format=False, a tensor that would be ",
                       layout::name_of(fitted), " is stored in its base format."));
  }
  return layout::fit(layout::base_of(fitted), sizes);
}

}  // namespace softnpu::runtime
