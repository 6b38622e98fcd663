#include "card/rule_cases.h"

namespace softnpu::card {
namespace {

using enum Condition::Test;

const RuleCase kCases[] = {
    {"bfloat16-arithmetic", {"*"}, {{"*", kHasDtype, {"bfloat16"}}}},
    {"repeat-interleave-float64", {"repeat_interleave"}, {{"*", kHasDtype, {"float64"}}}},
    {"uint64-arithmetic",
     {"add", "random", "uniform", "normal", "bernoulli"},
     {{"*", kHasDtype, {"uint64"}}}},
    {"complex-indexing", {"index", "gather"}, {{"*", kHasDtype, {"complex64", "complex128"}}}},
    {"normal-complex32", {"normal"}, {{"*", kHasDtype, {"complex32"}}}},

    {.rule = "float64-cast",
     .operators = {"_to_copy"},
     .conditions = {{"dtype", kHasDtype, {"float64"}},
                    {"device", kIsNone},
                    {"self", kLacksDtype, {"float64"}}},
     .result_dtype = "float32"},

    {.rule = "sync-in-loop",
     .operators = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique",
                   "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive",
                   "bincount"},
     .host_waits = true},
    {"sync-in-loop", {"index"}, {{"indices", kHasDtype, {"bool", "uint8"}}}, /*host_waits=*/true},
    {"sync-in-loop", {"repeat_interleave.Tensor"}, {{"output_size", kIsNone}}, /*host_waits=*/true},
};

}  // namespace

std::span<const RuleCase> rule_cases() { return kCases; }

}  // namespace softnpu::card
