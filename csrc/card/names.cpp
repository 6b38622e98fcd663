#include "card/names.h"

namespace softnpu::card {

std::string_view family_of(std::string_view op) {
  op = op.substr(0, op.find('.'));
  if (op.ends_with('_') && !op.ends_with("__")) {
    op.remove_suffix(1);
  }
  return op;
}

bool lists(std::string_view list, std::string_view word) {
  for (size_t at = list.find(word); at != std::string_view::npos; at = list.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || list[at - 1] == ' ') && (end == list.size() || list[end] == ' ')) {
      return true;
    }
  }
  return false;
}

}  // namespace softnpu::card
