#include <set>

#include "card/card_kernels.h"
#include "card/op_facts.h"
#include "card/rule_cases.h"
#include "check.h"

using namespace softnpu::card;

TEST(rules_have_distinct_ids_and_a_text) {
  std::set<std::string_view> ids;
  for (const Rule& rule : kRules) {
    CHECK(ids.insert(rule.id).second);
    CHECK(!rule.text.empty());
    CHECK(&rule_named(rule.id) == &rule);
  }
  CHECK_THROWS("there is no such rule", rule_named("rank-above-9"));
}

TEST(a_case_waits_changes_a_dtype_or_is_a_certain_refusal) {
  for (const RuleCase& each : rule_cases()) {
    CHECK(each.host_waits + !each.result_dtype.empty() + each.rule->raises() == 1);
  }
}

TEST(rules_get_their_level_from_certainty_and_effect) {
  CHECK(rule_named("rank-above-8").level() == Level::kError);
  CHECK(rule_named("stream-race").level() == Level::kError);
  CHECK(rule_named("float64-cast").level() == Level::kWarning);
  CHECK(rule_named("undocumented-dtype").level() == Level::kWarning);
  CHECK(rule_named("row-masked-whole").level() == Level::kWarning);
  CHECK(rule_named("host-fallback").level() == Level::kAdvice);
}

TEST(rules_hold_on_their_chips) {
  const auto holds = [](RuleId rule, const Series& on) {
    return (rule->chips & chips_of(on)) != 0;
  };
  CHECK(holds("bfloat16-cast", series::k310P) && !holds("bfloat16-cast", series::k310B));
  CHECK(holds("float8-cast", series::k910B) && !holds("float8-cast", series::k950));
}

TEST(facts_cover_whole_families_only) {
  CHECK(has_any(facts_of_aten("fill_.Scalar").traits, Trait::kOnlyMoves));
  CHECK(!has_any(facts_of_aten("masked_fill.Scalar").traits, Trait::kOnlyMoves));
  CHECK(family_of("__ior__.Tensor") == "__ior__");
}

TEST(a_family_is_in_one_row) {
  std::set<std::string_view> families;
  for (const AtenRow& row : aten_rows()) {
    for (const std::string_view family : row.families) {
      CHECK(families.insert(family).second);
    }
  }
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
