// What launch must know of an operator and its schema does not tell.
#pragma once

#include <string_view>

namespace softnpu::card {

enum class Note {
  // Of an argument:
  kHiddenWrite,     // it is written, though the schema does not say so
  kMayBeOnHost,     // it may be a CPU tensor, as for CUDA
  kWrittenInTiles,  // its kernel, one of ours, writes a tiled one where it lies
  // Of an argument, for the checker:
  kOverwritten,  // what it held plays no part, as with out=
  kUnread,       // only its sizes, dtype or storage matter
  kUnreadIfBetaIs0,
  kIndexed,  // only some of its elements are touched
  kCopied,   // its elements are moved, and nothing is computed from them
  // Of the operator:
  kCollective,
  kMovesBytes,   // a copy or cast between any devices, which applies the card's rules itself
  kIndexesHost,  // its npu indices may address a CPU tensor
  kWaitsForDevice,
  kAccumulates,  // the CPU's kernel sums float16 and bfloat16 in their own precision
};

// `op` is an overload without its namespace.
bool has_note(Note note, std::string_view op, std::string_view argument = {});

}  // namespace softnpu::card
