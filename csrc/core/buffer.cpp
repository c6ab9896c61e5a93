#include "core/buffer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace mixcomm {
namespace {

enum class Direction { Pack, Unpack };

// `Size` is the element size where it is a common one, so that memcpy becomes one move; else 0.
template <Direction direction, size_t Size>
std::byte* copy_row(std::byte* strided, std::byte* flat, Buffer::Axis axis, size_t size) {
  if (Size != 0) size = Size;
  for (int64_t i = 0; i < axis.length; ++i, strided += axis.stride, flat += size) {
    direction == Direction::Pack ? std::memcpy(flat, strided, size)
                                 : std::memcpy(strided, flat, size);
  }
  return flat;
}

// Returns the end of what it used of `flat`.
template <Direction direction>
std::byte* walk(std::byte* strided, std::byte* flat, std::span<const Buffer::Axis> axes,
                size_t size) {
  const Buffer::Axis axis = axes.front();
  if (axes.size() > 1) {
    for (int64_t i = 0; i < axis.length; ++i) {
      flat = walk<direction>(strided + i * axis.stride, flat, axes.subspan(1), size);
    }
    return flat;
  }
  if (axis.stride == static_cast<int64_t>(size)) {
    return copy_row<direction, 0>(strided, flat, {1, 0}, size * axis.length);
  }
  switch (size) {
    case 1:
      return copy_row<direction, 1>(strided, flat, axis, size);
    case 2:
      return copy_row<direction, 2>(strided, flat, axis, size);
    case 4:
      return copy_row<direction, 4>(strided, flat, axis, size);
    case 8:
      return copy_row<direction, 8>(strided, flat, axis, size);
    default:
      return copy_row<direction, 0>(strided, flat, axis, size);
  }
}

template <Direction direction>
void copy_elements(const Buffer& buffer, std::byte* flat) {
  if (buffer.count == 0) return;
  const size_t size = buffer.dtype.size();
  const Buffer::Axis whole{static_cast<int64_t>(buffer.count), static_cast<int64_t>(size)};
  walk<direction>(buffer.data, flat,
                  buffer.axes.empty() ? std::span(&whole, 1) : std::span(buffer.axes), size);
}

// Turns stored values into logical ones, and back. Both targets are little-endian.
void apply_lazy_signs(const Buffer& buffer, std::byte* flat) {
  if (!buffer.negated && !buffer.conjugated) return;
  const size_t size = buffer.dtype.size();
  const Scalar scalar = buffer.dtype.scalar();
  const bool integer = scalar >= Scalar::Int8 && scalar <= Scalar::UInt64;
  const bool complex = scalar >= Scalar::Complex64 || buffer.dtype == DType("complex32", 4);
  constexpr std::byte kSign{0x80};
  for (std::byte* element = flat; element < flat + buffer.bytes(); element += size) {
    if (integer) {
      uint64_t value = 0;
      std::memcpy(&value, element, size);
      value = -value;
      std::memcpy(element, &value, size);
      continue;
    }
    if (complex && buffer.negated) element[size / 2 - 1] ^= kSign;
    if (buffer.negated != buffer.conjugated) element[size - 1] ^= kSign;
  }
}

// The lowest address in use, and one past the highest.
std::pair<uintptr_t, uintptr_t> extent(const Buffer& buffer) {
  uintptr_t low = reinterpret_cast<uintptr_t>(buffer.data);
  if (buffer.axes.empty()) return {low, low + buffer.bytes()};
  uintptr_t high = low + buffer.dtype.size();
  for (auto [length, stride] : buffer.axes) (stride < 0 ? low : high) += (length - 1) * stride;
  return {low, high};
}

}  // namespace

void Buffer::set_layout(std::span<const int64_t> shape, std::span<const int64_t> byte_strides) {
  count = 1;
  axes.clear();
  for (size_t i = 0; i < shape.size(); ++i) {
    const Axis axis{shape[i], byte_strides[i]};
    count *= axis.length;
    if (axis.length == 1) continue;
    if (!axes.empty() && axes.back().stride == axis.length * axis.stride) {
      axes.back() = {axes.back().length * axis.length, axis.stride};
    } else {
      axes.push_back(axis);
    }
  }
  if (bytes() == 0 || (axes.size() == 1 && axes[0].stride == dtype.size())) axes.clear();
}

bool Buffer::repeats_elements() const {
  const auto [low, high] = extent(*this);
  return high - low < bytes() ||
         std::ranges::any_of(axes, [](Axis axis) { return axis.stride == 0; });
}

bool Buffer::overlaps(const Buffer& other) const {
  const auto [low, high] = extent(*this);
  const auto [other_low, other_high] = extent(other);
  return std::max(low, other_low) < std::min(high, other_high);
}

void Buffer::pack(std::byte* flat) const {
  copy_elements<Direction::Pack>(*this, flat);
  apply_lazy_signs(*this, flat);
}

void Buffer::unpack(std::byte* flat) const {
  apply_lazy_signs(*this, flat);
  copy_elements<Direction::Unpack>(*this, flat);
}

}  // namespace mixcomm
