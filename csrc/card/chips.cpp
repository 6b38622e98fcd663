#include "card/chips.h"

#include "base/sizes.h"

namespace softnpu::card {
namespace {

// Sizes marked "assumed" are not published; they are those of the nearest known chip, or a guess.
constexpr Chip kChips[] = {
    {"Ascend910PremiumA", 100, Series::k910A, 32 * kGiB, 32, 32, 32 * kMiB},
    {"Ascend910ProA", 101, Series::k910A, 32 * kGiB, 32, 32, 32 * kMiB},
    {"Ascend910A", 102, Series::k910A, 32 * kGiB, 32, 32, 32 * kMiB},
    {"Ascend910ProB", 103, Series::k910A, 32 * kGiB, 30, 30, 32 * kMiB},
    {"Ascend910B", 104, Series::k910A, 32 * kGiB, 30, 30, 32 * kMiB},
    {"Ascend310P1", 200, Series::k310P, 24 * kGiB, 8, 7, 16 * kMiB},  // assumed
    {"Ascend310P2", 201, Series::k310P, 24 * kGiB, 8, 7, 16 * kMiB},  // assumed
    {"Ascend310P3", 202, Series::k310P, 24 * kGiB, 8, 7, 16 * kMiB},
    {"Ascend310P4", 203, Series::k310P, 24 * kGiB, 8, 7, 16 * kMiB},  // assumed
    {"Ascend310P5", 204, Series::k310P, 24 * kGiB, 8, 7, 16 * kMiB},  // assumed
    {"Ascend310P7", 205, Series::k310P, 24 * kGiB, 8, 7, 16 * kMiB},  // assumed
    {"Ascend910B1", 220, Series::k910B, 64 * kGiB, 24, 48, 192 * kMiB},
    {"Ascend910B2", 221, Series::k910B, 64 * kGiB, 24, 48, 192 * kMiB},
    {"Ascend910B2C", 222, Series::k910B, 64 * kGiB, 24, 48, 192 * kMiB},
    {"Ascend910B3", 223, Series::k910B, 64 * kGiB, 20, 40, 192 * kMiB},
    {"Ascend910B4", 224, Series::k910B, 32 * kGiB, 20, 40, 96 * kMiB},
    {"Ascend910B4-1", 225, Series::k910B, 64 * kGiB, 20, 40, 96 * kMiB},  // L2 assumed
    {"Ascend310B1", 240, Series::k310B, 8 * kGiB, 1, 1, 4 * kMiB},        // memory and L2 assumed
    {"Ascend310B2", 241, Series::k310B, 8 * kGiB, 1, 1, 4 * kMiB},        // memory and L2 assumed
    {"Ascend310B3", 242, Series::k310B, 8 * kGiB, 1, 1, 4 * kMiB},        // memory and L2 assumed
    {"Ascend310B4", 243, Series::k310B, 8 * kGiB, 1, 1, 4 * kMiB},        // memory and L2 assumed
    {"Ascend910_9391", 250, Series::k910_93, 64 * kGiB, 24, 48, 192 * kMiB},
    {"Ascend910_9392", 251, Series::k910_93, 64 * kGiB, 24, 48, 192 * kMiB},
    {"Ascend910_9381", 252, Series::k910_93, 64 * kGiB, 24, 48, 192 * kMiB},
    {"Ascend910_9382", 253, Series::k910_93, 64 * kGiB, 24, 48, 192 * kMiB},
    {"Ascend910_9372", 254, Series::k910_93, 64 * kGiB, 20, 40, 192 * kMiB},
    {"Ascend910_9362", 255, Series::k910_93, 64 * kGiB, 20, 40, 192 * kMiB},
    {"Ascend910_9363", 256, Series::k910_93, 64 * kGiB, 20, 40, 192 * kMiB},
    {"Ascend950", 260, Series::k950, 64 * kGiB, 24, 48, 192 * kMiB},  // assumed
};

static_assert(std::size(kChips) <= 64, "a finding has one bit for each chip");

}  // namespace

std::span<const Chip> chips() { return kChips; }

}  // namespace softnpu::card
