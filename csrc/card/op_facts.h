// What launch and the checker must know of an operator, and its schema does not tell. ATen's are in
// aten_ops.cpp, and a fused operator's in its declaration.
#pragma once

#include <span>
#include <vector>

#include "base/names.h"
#include "card/chips.h"

namespace softnpu::card {

// Of a tensor argument.
enum class Access : uint32_t {
  kOrdinary = 0,
  kHiddenWrite = 1 << 0,     // it is written, though the schema does not say so
  kMayBeOnHost = 1 << 1,     // it may be a CPU tensor, as for CUDA
  kWrittenInTiles = 1 << 2,  // our kernel writes a tiled one where it lies
  kOverwritten = 1 << 3,     // what it held plays no part, as with out=
  kUnread = 1 << 4,          // only its sizes, dtype or storage matter
  kUnreadIfBetaIs0 = 1 << 5,
  kIndexed = 1 << 6,  // only some of its elements are touched
  kCopied = 1 << 7,   // its elements are moved, and nothing is computed from them
};

enum class Trait : uint32_t {
  kNoTrait = 0,
  kMovesBytes = 1 << 0,  // a copy or cast between any devices
  kCollective = 1 << 1,
  kIndexesHost = 1 << 2,    // its npu indices may address a CPU tensor
  kIndexesSlices = 1 << 3,  // an index names a whole slice of its first operand
  kAddsByIndex = 1 << 4,
  kAccumulates = 1 << 5,  // the CPU's kernel sums float16 and bfloat16 in their own precision
  kOnlyMoves = 1 << 6,    // so it works in a dtype that a chip cannot compute in
  kAnyRank = 1 << 7,
  kTakesNz = 1 << 8,  // its aclnn kernel reads FRACTAL_NZ operands as they are
  kHasNzWeight = 1 << 9,
  kKeepsFormat = 1 << 10,  // on the aclop path its result has its input's format, as if pointwise
  kHf32Conv = 1 << 11,     // the switch that lets it round float32 operands
  kHf32Matmul = 1 << 12,
  kReadsTiles = 1 << 13,  // its CPU kernel is ours, and takes tiled operands
};

template <class Flags>
concept OpFlags = std::same_as<Flags, Access> || std::same_as<Flags, Trait>;

template <OpFlags Flags>
constexpr Flags operator|(Flags first, Flags second) {
  return Flags{static_cast<uint32_t>(first) | static_cast<uint32_t>(second)};
}

template <OpFlags Flags>
constexpr bool has_any(Flags set, Flags wanted) {
  return (static_cast<uint32_t>(set) & static_cast<uint32_t>(wanted)) != 0;
}

struct ArgumentAccess {
  Name argument;  // "*" is every tensor
  Access access;
};

struct OpFacts {
  Trait traits{};
  std::vector<ArgumentAccess> access;
  ChipSet chips = kEveryChip;       // that have it
  ChipSet listed_for = kEveryChip;  // that upstream's documents list it for
};

// "add_.Tensor" and "add.out" are both of the family "add".
constexpr Name family_of(Name op) {
  op = op.substr(0, op.find('.'));
  return op.ends_with('_') && !op.ends_with("__") ? op.substr(0, op.size() - 1) : op;
}

// An argument need not be in every overload of its families.
struct AtenRow {
  Names families;
  Trait traits;
  std::initializer_list<ArgumentAccess> access = {};
};

std::span<const AtenRow> aten_rows();
OpFacts facts_of_aten(Name op);

}  // namespace softnpu::card
