#pragma once

#include <algorithm>
#include <array>

namespace softnpu {

// A list that lives on the stack. Making or copying one costs only the items in use.
template <class Item, int kCapacity>
class ShortList {
 public:
  ShortList() {}  // NOLINT(modernize-use-equals-default): a defaulted one would zero the items
  ShortList(const ShortList& other) { *this = other; }
  ShortList& operator=(const ShortList& other) {
    if (this != &other) {
      size_ = other.size_;
      std::copy(other.begin(), other.end(), begin());
    }
    return *this;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Item* begin() { return items_.data(); }
  Item* end() { return begin() + size_; }
  const Item* begin() const { return items_.data(); }
  const Item* end() const { return begin() + size_; }
  Item& operator[](int index) { return items_[index]; }
  const Item& operator[](int index) const { return items_[index]; }
  Item& back() { return items_[size_ - 1]; }
  const Item& back() const { return items_[size_ - 1]; }

  void push_back(const Item& item) { items_.at(size_++) = item; }
  void truncate(int size) { size_ = size; }
  void erase(int index) {
    std::copy(begin() + index + 1, end(), begin() + index);
    --size_;
  }

 private:
  int size_ = 0;
  std::array<Item, kCapacity> items_;
};

}  // namespace softnpu
