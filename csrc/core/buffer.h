#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "core/dtype.h"

namespace mixcomm {

// A caller's tensor, with any strides.
struct Buffer {
  struct Axis {
    int64_t length;
    int64_t stride;  // in bytes
  };

  std::byte* data = nullptr;
  size_t count = 0;
  DType dtype;
  int device = -1;  // a GPU's index, if it lies there: then only Python may touch the data
  bool readonly = false;
  std::vector<Axis> axes;  // outermost first; empty when the elements lie in order
  // torch negates and conjugates lazily: the values then differ from what memory holds.
  bool negated = false;
  bool conjugated = false;
  std::shared_ptr<void> owner;

  // Sets `count` and `axes`, merging the axes that can be walked as one.
  void set_layout(std::span<const int64_t> shape, std::span<const int64_t> byte_strides);

  size_t bytes() const { return count * dtype.size(); }
  bool is_flat() const { return axes.empty() && !negated && !conjugated; }
  // Whether two of its elements certainly share memory, as in an expanded tensor.
  bool repeats_elements() const;
  // Whether the address ranges that the two span meet.
  bool overlaps(const Buffer& other) const;

  // Copy the values, in logical order, to or from `bytes()` of contiguous memory.
  void pack(std::byte* flat) const;
  void unpack(std::byte* flat) const;  // may change `flat`
};

// A contiguous stand-in for a buffer: the buffer's own memory where that will do, else a copy.
class Flat {
 public:
  Flat() = default;
  static Flat for_reading(const Buffer& buffer, bool force_copy = false) {
    Flat flat(buffer, force_copy);
    if (flat.copy_) buffer.pack(flat.data_);
    return flat;
  }
  static Flat for_writing(const Buffer& buffer) { return Flat(buffer, false); }

  std::byte* data() const { return data_; }
  void write_back(const Buffer& buffer) const {
    if (copy_) buffer.unpack(data_);
  }

 private:
  Flat(const Buffer& buffer, bool force_copy) : data_(buffer.data) {
    if (buffer.device >= 0) throw std::logic_error("a GPU tensor was not staged");
    if (buffer.is_flat() && !force_copy) return;
    copy_.reset(new std::byte[buffer.bytes()]);
    data_ = copy_.get();
  }

  std::byte* data_ = nullptr;
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace mixcomm
