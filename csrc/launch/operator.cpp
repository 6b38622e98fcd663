#include "launch/operator.h"

#include <algorithm>

#include "card/names.h"
#include "card/schema_notes.h"

namespace softnpu::launch {
namespace {

static_assert(static_cast<int>(c10::ScalarType::NumOptions) <= 64, "DtypeSet is too narrow");

// The kind of what an argument holds, through any Optional, and for tensors through any List.
c10::TypeKind element_kind(const c10::TypePtr& type) {
  const c10::TypeKind kind = type->kind();
  if (kind != c10::TypeKind::OptionalType && kind != c10::TypeKind::ListType) {
    return kind;
  }
  const c10::TypeKind inner = element_kind(type->containedType(0));
  return kind == c10::TypeKind::OptionalType || inner == c10::TypeKind::TensorType ? inner : kind;
}

DtypeSet dtypes_named(std::string_view names) {
  DtypeSet dtypes = 0;
  for (const auto& [name, dtype] : c10::getStringToDtypeMap()) {
    if (card::lists(names, name)) {
      dtypes |= dtype_bit(dtype);
    }
  }
  return dtypes;
}

// A structured operator reaches the card as its out= form, and the warning names that one.
std::string out_form_of(const Operator& op) {
  const std::string family = "aten::" + std::string(card::family_of(op.overload));
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name != family) {
      continue;
    }
    const auto sibling = c10::Dispatcher::singleton().findSchema(name);
    if (sibling &&
        std::ranges::count(sibling->schema().arguments(), false, &c10::Argument::is_out) ==
            std::ssize(op.handle.schema().arguments()) &&
        sibling->schema().arguments().back().is_out()) {
      return c10::toString(name);
    }
  }
  return op.name;
}

std::string fallback_name_of(const Operator& op) {
  const auto has = [&](c10::DispatchKey key) { return op.handle.hasKernelForDispatchKey(key); };
  if (op.card.exists() || op.moves_bytes || has(c10::DispatchKey::CompositeExplicitAutograd) ||
      has(c10::DispatchKey::CompositeImplicitAutograd)) {
    return "";
  }
  return has(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) ? out_form_of(op) : op.name;
}

}  // namespace

Operator::Operator(const c10::OperatorHandle& handle)
    : handle(handle),
      name(c10::toString(handle.operator_name())),
      overload(name.substr(name.find("::") + 2)),
      kernel(kernel_for(name)),
      argument_count(handle.schema().arguments().size()) {
  // Another library's operator may share a name with one in the tables.
  const bool known = name.starts_with("aten::") || name.starts_with("npu::");
  const std::string_view key = known ? std::string_view(overload) : std::string_view(name);
  const OwnOperator* own = own_operator(name);
  if (own != nullptr) {
    kernel.tiles = own->tiles;
  }

  for (size_t position = 0; position < argument_count; ++position) {
    const c10::Argument& argument = handle.schema().arguments()[position];
    const c10::TypeKind kind = element_kind(argument.type());
    if (kind == c10::TypeKind::TensorType) {
      const bool annotated = argument.alias_info() && argument.alias_info()->isWrite();
      operands.push_back(
          {position, annotated || card::has_note(card::Note::kHiddenWrite, key, argument.name()),
           own != nullptr ? card::lists(own->on_host, argument.name())
                          : card::has_note(card::Note::kMayBeOnHost, key, argument.name())});
    } else if (kind == c10::TypeKind::GeneratorType) {
      generator_position = position;
    } else if (kind == c10::TypeKind::DeviceObjType) {
      device_position = position;
    } else if (argument.name() == "accumulate") {
      accumulate_position = position;
    }
  }
  std::ranges::stable_partition(operands, &Operand::written);
  returns_view = launch::returns_view(handle.schema());

  moves_bytes = card::has_note(card::Note::kMovesBytes, key);
  indexes_host = card::has_note(card::Note::kIndexesHost, key);
  waits_for_device = card::has_note(card::Note::kWaitsForDevice, key);
  accumulates = card::has_note(card::Note::kAccumulates, key);

  card = own != nullptr ? card::CardKernel{true, true} : card::nearest_card_kernel(key);
  takes_nz = own != nullptr || card::aclnn_takes_nz(key);
  fallback_name = fallback_name_of(*this);
  for (const card::Rule& rule : card::all()) {
    if (card.exists() && rule.covers(key)) {
      refusals.push_back({&rule, dtypes_named(rule.dtypes)});
    }
  }
}

bool has_scalar_operand(const Operator& op, const c10::IValue* arguments) {
  return op.argument_count > 1 && (arguments[1].isScalar() ||
                                   (arguments[1].isTensor() && arguments[1].toTensor().defined() &&
                                    arguments[1].toTensor().is_cpu()));
}

bool returns_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

bool is_built_in(std::string_view name) {
  return card::lists("aten npu atb softnpu", name.substr(0, name.find("::")));
}

}  // namespace softnpu::launch
