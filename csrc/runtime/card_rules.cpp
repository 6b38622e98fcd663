#include "runtime/card_rules.h"

#include <c10/util/Exception.h>

#include "card/rules.h"
#include "device/settings.h"

namespace softnpu::runtime {

void detail::report(std::string_view rule, const std::string& detail) {
  if (DeviceListener* listener = runtime::device_listener()) {
    listener->found(card::named(rule), detail);
  }
}

// An opening starts with the name of the operator, and goes on with the card's own words.
void detail::report_refusal(std::string_view rule, const std::string& opening,
                            const std::string& detail) {
  report(rule, opening.substr(0, opening.find(": ")) + " got " + detail);
}

bool holds(std::string_view rule) {
  const device::Settings& settings = device::settings();
  return settings.card_rules && card::named(rule).holds_on(settings.chip->series);
}

bool enforced(std::string_view rule) {
  report(rule);
  return holds(rule);
}

void refuse(std::string_view rule, const std::string& opening, const std::string& detail,
            ErrorCode code) {
  detail::report_refusal(rule, opening, detail);
  TORCH_CHECK(false, opening, " (", card::named(rule).text, "; got ", detail, ") [rule ", rule,
              " on ", device::settings().chip->name, "]", error_suffix(code));
}

std::string kernel_failure(std::string_view op, const std::string& kernel) {
  return c10::str(op, ": NPU function error: call ", kernel, " failed, error code is 161002");
}

}  // namespace softnpu::runtime
