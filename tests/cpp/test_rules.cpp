#include <set>

#include "card/card_kernels.h"
#include "card/names.h"
#include "card/rules.h"
#include "check.h"

using namespace softnpu::card;

TEST(rules_have_distinct_ids_and_a_text) {
  std::set<std::string_view> ids;
  for (const Rule& rule : all()) {
    CHECK(ids.insert(rule.id).second);
    CHECK(!rule.text.empty());
    CHECK(rule.operators.empty() == rule.dtypes.empty());
    CHECK(&named(rule.id) == &rule);
  }
  CHECK_THROWS("no rule is named rank-above-9", named("rank-above-9"));
}

TEST(rules_refuse_only_when_certain) {
  for (const Rule& rule : all()) {
    CHECK(rule.operators.empty() || rule.certainty == Certainty::kCertain);
  }
}

TEST(rules_get_their_level_from_certainty_and_effect) {
  CHECK(named("rank-above-8").level() == Level::kError);
  CHECK(named("stream-race").level() == Level::kError);
  CHECK(named("float64-cast").level() == Level::kWarning);
  CHECK(named("undocumented-dtype").level() == Level::kWarning);
  CHECK(named("row-masked-whole").level() == Level::kWarning);
  CHECK(named("host-fallback").level() == Level::kAdvice);
}

TEST(rules_hold_on_their_chips) {
  CHECK(named("bfloat16-cast").holds_on(Series::k310P));
  CHECK(!named("bfloat16-cast").holds_on(Series::k310B));
  CHECK(named("float8-cast").holds_on(Series::k910B));
  CHECK(!named("float8-cast").holds_on(Series::k950));
}

TEST(rules_cover_whole_families_only) {
  const Rule& rule = named("uint64-arithmetic");
  CHECK(rule.covers("add.Tensor") && rule.covers("add_.Scalar") && rule.covers("random_.from"));
  CHECK(!rule.covers("addmm") && !rule.covers("scatter_add"));
  CHECK(named("bfloat16-arithmetic").covers("mul.Tensor"));
  CHECK(!named("bfloat16-arithmetic").covers("fill_.Scalar"));
  CHECK(family_of("__ior__.Tensor") == "__ior__");
}

TEST(card_kernels_know_their_paths) {
  CHECK(card_kernel("abs").aclnn && card_kernel("abs").aclop);
  CHECK(card_kernel("sort.stable").aclnn && !card_kernel("sort.stable").aclop);
  CHECK(!card_kernel("lstm_cell").aclnn && card_kernel("lstm_cell").aclop);
  CHECK(!card_kernel("gelu").exists() && nearest_card_kernel("gelu").exists());
  CHECK(!nearest_card_kernel("lgamma.out").exists());
}

TEST(card_kernels_have_aclnn_names) {
  CHECK(aclnn_name("add.Tensor", true) == "aclnnAdds");
  CHECK(aclnn_name("copy_", false) == "aclnnInplaceCopy");
  CHECK(aclnn_name("_log_softmax.out", false) == "aclnnLogSoftmax");
}
