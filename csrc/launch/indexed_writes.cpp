#include "launch/indexed_writes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

#include "tensor/partial_copy.h"
#include "tensor/relabel.h"
#include "tensor/tensors.h"

namespace softnpu::launch {
namespace {

using at::Tensor;
using c10::DimVector;
using c10::IValue;

// Costs, in elements of a whole tensor that could be converted in the same time.
constexpr int64_t kCostOfCall = 1 << 14;
constexpr int64_t kCostOfSlice = 256;
constexpr int64_t kCostOfScatteredElement = 8;

Tensor plain_on_host(const Tensor& tensor) { return tensor::host_alias(tensor::plain(tensor)); }

bool is_index(const Tensor& tensor) {
  return tensor.scalar_type() == c10::kLong || tensor.scalar_type() == c10::kInt;
}

// The distinct slices that a call names. See Note [Slices].
class Selection {
 public:
  explicit Selection(Tensor whole) : whole_(std::move(whole)) {}

  const Tensor& whole() const { return whole_; }
  void narrow(c10::IntArrayRef sizes) {
    whole_ = tensor::tensor_like(whole_, tensor::storage_of(whole_));
    compat::set_geometry(whole_, sizes, DimVector(whole_.strides()));
  }

  // Starts on `count` positions. False if so many cost more than the whole tensor.
  bool begin(DimVector indexed, int64_t count, int64_t whole_cost) {
    indexed_ = std::move(indexed);
    int64_t elements = 1;
    bool scattered = true;
    for (int64_t d = 0; d < whole_.dim(); ++d) {
      if (!std::ranges::binary_search(indexed_, d)) {
        elements *= whole_.size(d);
        scattered &= whole_.stride(d) != 1;
      }
    }
    if (count >
        whole_cost / (kCostOfSlice + (scattered ? elements * kCostOfScatteredElement : 0))) {
      return false;
    }
    positions_.assign(count, 0);
    return true;
  }

  // Appends a coordinate below `size` to each position. False if one is out of range.
  bool add(const Tensor& coordinates, int64_t size, bool wraps) {
    const Tensor dense = coordinates.to(c10::kLong).contiguous();
    const int64_t* next = dense.const_data_ptr<int64_t>();
    for (int64_t& position : positions_) {
      const int64_t coordinate = *next++;
      if (coordinate < (wraps ? -size : 0) || coordinate >= size) {
        return false;
      }
      position = position * size + coordinate + (coordinate < 0 ? size : 0);
    }
    return true;
  }

  // Copies the slices out, and gives each position's place among them.
  Tensor read(c10::IntArrayRef sizes, c10::ScalarType dtype) {
    const Tensor places = compat::empty_cpu(sizes, c10::kLong);
    int64_t* const place = places.mutable_data_ptr<int64_t>();
    if (names_every_slice()) {
      std::ranges::copy(positions_, place);
      slices_ = whole_.movedim(indexed_[0], 0);
      return places.to(dtype);
    }
    distinct_ = positions_;
    std::ranges::sort(distinct_);
    distinct_.erase(std::ranges::unique(distinct_).begin(), distinct_.end());
    slices_ = tensor::read_slices(whole_, indexed_, distinct_);
    std::ranges::transform(positions_, place, [&](int64_t position) {
      return std::ranges::lower_bound(distinct_, position) - distinct_.begin();
    });
    return places.to(dtype);
  }

  const Tensor& slices() const { return slices_; }

  // In the whole tensor's rank: they lie along the first indexed dimension.
  Tensor slices_in_rank() const {
    Tensor view = slices_.movedim(0, indexed_[0]);
    for (const int64_t d : c10::IntArrayRef(indexed_).slice(1)) {
      view = view.unsqueeze(d);
    }
    return view;
  }

  void write_back() const { tensor::write_slices(whole_, indexed_, distinct_, slices_); }

 private:
  // Then a plain tensor on the host needs no copy, as when experts' rows are added up.
  bool names_every_slice() const {
    if (!whole_.is_cpu() || indexed_.size() != 1 ||
        std::ssize(positions_) < whole_.size(indexed_[0])) {
      return false;
    }
    std::vector<char> named(whole_.size(indexed_[0]));
    for (const int64_t position : positions_) {
      named[position] = 1;
    }
    return std::ranges::count(named, 0) == 0;
  }

  Tensor whole_;
  DimVector indexed_;
  std::vector<int64_t> positions_;
  std::vector<int64_t> distinct_;
  Tensor slices_;
};

// Each of these selects a call's slices and restates its arguments for them. The CPU's kernel
// checks whatever they leave as it was.
using Restate = bool (*)(Selection& selection, IValue* arguments);

// (self, dim, index, ...)
template <bool kWraps>
bool restate_along_dimension(Selection& selection, IValue* arguments) {
  const Tensor& self = selection.whole();
  const int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), self.dim());
  const Tensor index = arguments[2].toTensor();
  if (!is_index(index) || !selection.begin({dim}, index.numel(), self.numel()) ||
      !selection.add(plain_on_host(index), self.size(dim), kWraps)) {
    return false;
  }
  arguments[2] = selection.read(index.sizes(), index.scalar_type());
  arguments[0] = selection.slices_in_rank();
  return true;
}

// (self, index, ...), where the index counts all elements.
bool restate_put(Selection& selection, IValue* arguments) {
  const Tensor& self = selection.whole();
  const Tensor index = arguments[1].toTensor();
  DimVector all(self.dim());
  std::iota(all.begin(), all.end(), 0);
  if (!is_index(index) || !selection.begin(all, index.numel(), self.numel()) ||
      !selection.add(plain_on_host(index), self.numel(), /*wraps=*/true)) {
    return false;
  }
  arguments[1] = selection.read(index.sizes(), index.scalar_type());
  arguments[0] = selection.slices();
  return true;
}

// (self, indices, ...)
bool restate_index_put(Selection& selection, IValue* arguments) {
  const Tensor& self = selection.whole();
  std::vector<Tensor> indices;  // one for each leading dimension, with masks taken apart
  for (const IValue& each : arguments[1].toListRef()) {
    const Tensor index = each.isTensor() ? each.toTensor() : Tensor();
    if (!index.defined() || is_index(index)) {
      indices.push_back(index.defined() ? plain_on_host(index) : index);
    } else if (index.scalar_type() == c10::kBool && index.dim() > 0 &&
               index.sizes() == self.sizes().slice(indices.size(), index.dim())) {
      std::ranges::copy(plain_on_host(index).nonzero().unbind(1), std::back_inserter(indices));
    } else {
      return false;
    }
  }
  DimVector indexed;
  DimVector sizes;
  for (int64_t d = 0; d < std::ssize(indices); ++d) {
    if (indices[d].defined()) {
      indexed.push_back(d);
      sizes = at::infer_size_dimvector(sizes, indices[d].sizes());
    }
  }
  if (indexed.empty() || std::ssize(indices) > self.dim() ||
      !selection.begin(indexed, c10::multiply_integers(sizes), self.numel()) ||
      !std::ranges::all_of(indexed, [&](int64_t d) {
        return selection.add(indices[d].expand(sizes), self.size(d), /*wraps=*/true);
      })) {
    return false;
  }
  const Tensor places = selection.read(sizes, c10::kLong);
  c10::List<std::optional<Tensor>> restated;
  restated.resize(indices.size());
  for (const int64_t d : indexed) {
    restated.set(d, d == indexed[0] ? places : places.new_zeros({}));
  }
  arguments[1] = std::move(restated);
  arguments[0] = selection.slices_in_rank();
  return true;
}

// (self, dim, index, src or value, ...). A slice spans the dimensions where the index is expanded.
bool restate_scatter(Selection& selection, IValue* arguments) {
  const Tensor self = selection.whole();
  const int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), self.dim());
  const Tensor index = arguments[2].toTensor();
  Tensor source = arguments[3].isTensor() ? arguments[3].toTensor() : Tensor();
  if (!is_index(index) || index.dim() != self.dim() ||
      (source.defined() && source.dim() != self.dim())) {
    return false;
  }
  DimVector indexed;
  DimVector spanned;
  DimVector reached(index.sizes());
  DimVector distinct(index.sizes());
  DimVector restated = {-1};
  reached[dim] = self.size(dim);
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (reached[d] > self.size(d) || (source.defined() && index.size(d) > source.size(d))) {
      return false;
    }
    if (d == dim || (index.size(d) > 1 && index.stride(d) != 0)) {
      indexed.push_back(d);
    } else {
      spanned.push_back(d);
      restated.push_back(index.size(d));
      distinct[d] = 1;
    }
  }
  restated[0] = c10::multiply_integers(distinct);
  selection.narrow(reached);
  if (index.numel() == 0 || !selection.begin(indexed, restated[0], self.numel())) {
    return false;
  }
  for (const int64_t d : indexed) {
    DimVector along(self.dim() - d, 1);
    along[0] = distinct[d];
    const Tensor coordinates =
        d == dim ? tensor::plain(tensor::host_alias(index).as_strided(distinct, index.strides()))
                 : at::arange(distinct[d]).view(along).expand(distinct);
    if (!selection.add(coordinates, reached[d], /*wraps=*/false)) {
      return false;
    }
  }
  DimVector column(restated.size(), 1);
  column[0] = restated[0];
  arguments[2] = selection.read(column, index.scalar_type()).expand(restated);
  if (source.defined()) {
    indexed.append(spanned);
    source = tensor::plain(tensor::host_alias(source).as_strided(index.sizes(), source.strides()));
    arguments[3] = source.permute(indexed).reshape(restated);
  }
  arguments[1] = 0;
  arguments[0] = selection.slices();
  return true;
}

// (self, mask, ...). A slice spans the dimensions where the mask is broadcast, but only the last
// ones if the elements must keep their order.
template <bool kInOrder>
bool restate_masked(Selection& selection, IValue* arguments) {
  const Tensor& self = selection.whole();
  if (arguments[1].toTensor().scalar_type() != c10::kBool) {
    return false;
  }
  const Tensor mask = plain_on_host(arguments[1].toTensor()).expand(self.sizes());
  DimVector indexed;
  DimVector distinct(self.dim(), 1);
  for (int64_t d = self.dim() - 1; d >= 0; --d) {
    if ((mask.size(d) > 1 && mask.stride(d) != 0) || (kInOrder && !indexed.empty())) {
      indexed.insert(indexed.begin(), d);
      distinct[d] = mask.size(d);
    }
  }
  const Tensor flags = mask.as_strided(distinct, mask.strides());
  if (!selection.begin(indexed, flags.count_nonzero().item<int64_t>(), self.numel())) {
    return false;
  }
  const Tensor positions = flags.flatten().nonzero();
  selection.add(positions, flags.numel(), /*wraps=*/false);
  selection.read(positions.sizes(), c10::kLong);
  arguments[1] = at::ones({}, c10::kBool);
  arguments[0] = selection.slices();
  return true;
}

struct Form {
  Names operators;
  Restate restate;
};

const Form kForms[] = {
    {{"aten::index_add_", "aten::index_copy_", "aten::index_reduce_"},
     restate_along_dimension<false>},
    {{"aten::index_fill_"}, restate_along_dimension<true>},
    {{"aten::put_"}, restate_put},
    {{"aten::index_put_", "aten::_index_put_impl_"}, restate_index_put},
    {{"aten::scatter_", "aten::scatter_add_", "aten::scatter_reduce_"}, restate_scatter},
    {{"aten::masked_fill_"}, restate_masked<false>},
    {{"aten::masked_scatter_"}, restate_masked<true>},
};

// The CPU's kernel refuses these, or gives them a meaning that a copy would lose.
bool has_overlaps(const OpInfo& op, const IValue* arguments) {
  const Tensor& self = arguments[0].toTensor();
  bool overlaps = tensor::may_overlap_itself(self.sizes(), self.strides());
  for (const OpInfo::Operand& operand : c10::ArrayRef(op.operands).slice(1)) {
    for_each_tensor(arguments[operand.position], [&](const Tensor& other) {
      const at::MemOverlapStatus status = at::get_overlap_status(self, other);
      overlaps |= status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial;
    });
  }
  return overlaps;
}

}  // namespace

bool run_on_slices(const OpInfo& op, Stack& stack, c10::function_ref<void()> kernel) {
  IValue* arguments = op.arguments(stack);
  if (op.operands.empty() || !op.operands[0].written || !arguments[0].isTensor()) {
    return false;
  }
  const Tensor self = arguments[0].toTensor();
  if (self.numel() < kCostOfCall || self.layout() != c10::kStrided || self.is_quantized() ||
      self.is_nested() || self.is_conj() || self.is_neg()) {
    return false;
  }
  const auto* form = std::ranges::find_if(
      kForms, [&](const Form& each) { return is_in(op.schema.name(), each.operators); });
  if (form == std::end(kForms) || has_overlaps(op, arguments)) {
    return false;
  }

  const size_t depth = stack.size() - op.argument_count;
  const c10::SmallVector<IValue, 8> saved(arguments, arguments + op.argument_count);
  Selection selection(self);
  bool done = false;
  try {
    if (form->restate(selection, arguments)) {
      kernel();
      done = true;
    }
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    done = false;
  }
  stack.resize(depth);
  if (done) {
    selection.write_back();
    stack.emplace_back(self);
  } else {
    stack.insert(stack.end(), saved.begin(), saved.end());
  }
  return done;
}

}  // namespace softnpu::launch
