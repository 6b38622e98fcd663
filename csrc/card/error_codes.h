#pragma once

namespace softnpu::card {

// The number that ends an error of the card's: two digits of module and three of kind.
enum class ErrorCode {
  kParameter = 1,
  kType = 2,
  kValue = 3,
  kUnsupported = 7,
  kOpsParameter = 1001,
  kOpsType = 1002,
  kOpsValue = 1003,
  kOpsUnsupported = 1007,
  kOpsKernel = 1100,
  kDistParameter = 2001,
  kDistType = 2002,
  kDistValue = 2003,
  kDistUnsupported = 2007,
  kDistTimeout = 2011,
  kDistCall = 2200,
};

}  // namespace softnpu::card
