#include "kernels/codecs.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <cstring>

#include "kernels/kernels.h"
#include "python/arrays.h"

namespace mixcomm {
namespace {

size_t blocks_in(size_t count) { return (count + kCodecBlock - 1) / kCodecBlock; }

const CodecKernels& codec_named(std::string_view name) {
  const CodecKernels* codec = find_codec(name);
  require(codec, "there is no kernel for this codec");
  return *codec;
}

using Key = std::optional<uint32_t>;

Rounding rounding_for(size_t count, const Memory& errors, const Memory& updated, Key key) {
  if (!errors.data()) return {nullptr, nullptr, key};
  const size_t bytes = blocks_in(count) * kCodecBlock * sizeof(float);
  require(errors.size() >= bytes && updated.size() >= bytes, "the errors are too short");
  require(count == 0 || reinterpret_cast<uintptr_t>(updated.data()) % kCacheLine == 0,
          "the updated errors are not aligned");
  return {reinterpret_cast<float*>(errors.data()), reinterpret_cast<float*>(updated.data()), key};
}

Deal deal_for(const CodecKernels& codec, size_t count, const Memory& payloads, size_t parts) {
  require(parts > 0 &&
              payloads.size() == (blocks_in(count) + parts - 1) / parts * parts * codec.block_bytes,
          "the payloads do not fit the tensor");
  return {parts, payloads.size() / parts};
}

// A payload's last block may be only padding, and must not carry what the memory held before.
void clear_last_blocks(const CodecKernels& codec, std::byte* payloads, Deal deal) {
  for (size_t part = 1; part <= deal.parts && deal.stride > 0; ++part) {
    std::memset(payloads + part * deal.stride - codec.block_bytes, 0, codec.block_bytes);
  }
}

void encode(std::string_view name, nb::handle x_array, std::string_view dtype_name, float weight,
            nb::handle errors_array, nb::handle updated_array, Key key, nb::handle payloads_array,
            size_t parts) {
  const CodecKernels& codec = codec_named(name);
  const DType dtype = float_named(dtype_name);
  const Memory x(x_array, PyBUF_SIMPLE), payloads(payloads_array, PyBUF_WRITABLE);
  const Memory errors(errors_array, PyBUF_WRITABLE), updated(updated_array, PyBUF_WRITABLE);
  const size_t count = x.size() / dtype.size();
  const Rounding rounding = rounding_for(count, errors, updated, key);
  const Deal deal = deal_for(codec, count, payloads, parts);
  WithoutGil released;
  clear_last_blocks(codec, payloads.data(), deal);
  codec.encode({x.data(), dtype.scalar(), count, weight, rounding, payloads.data(), deal});
}

void merge(std::string_view name, nb::handle payloads_array, size_t count, float divisor,
           nb::handle errors_array, nb::handle updated_array, Key key, nb::handle payload_array) {
  const CodecKernels& codec = codec_named(name);
  const Memory payloads(payloads_array, PyBUF_SIMPLE), payload(payload_array, PyBUF_WRITABLE);
  const Memory errors(errors_array, PyBUF_WRITABLE), updated(updated_array, PyBUF_WRITABLE);
  const size_t stride = payload.size();
  require(stride >= std::max<size_t>(blocks_in(count), 1) * codec.block_bytes &&
              payloads.size() >= stride && payloads.size() % stride == 0,
          "the payloads do not fit the tensor");
  const Rounding rounding = rounding_for(count, errors, updated, key);
  WithoutGil released;
  clear_last_blocks(codec, payload.data(), {1, stride});
  codec.merge({payloads.data(),
               {payloads.size() / stride, stride},
               count,
               divisor,
               rounding,
               payload.data()});
}

void sum(std::string_view name, nb::handle payloads_array, size_t parts, size_t own_part,
         nb::handle own_array, std::string_view own_dtype_name, float weight, float divisor,
         nb::handle out_array, std::string_view out_dtype_name) {
  const CodecKernels& codec = codec_named(name);
  const DType own_dtype = float_named(own_dtype_name), out_dtype = float_named(out_dtype_name);
  const Memory payloads(payloads_array, PyBUF_SIMPLE), own(own_array, PyBUF_SIMPLE);
  const Memory out(out_array, PyBUF_WRITABLE);
  const size_t count = own.size() / own_dtype.size();
  require(out.size() == count * out_dtype.size(), "the result does not fit the tensor");
  require(own_part < parts && payloads.size() / parts >= blocks_in(count) * codec.block_bytes,
          "the payloads do not fit the tensor");
  WithoutGil released;
  codec.sum({payloads.data(),
             {parts, payloads.size() / parts},
             own_part,
             own.data(),
             own_dtype.scalar(),
             weight,
             count,
             divisor,
             out.data(),
             out_dtype.scalar()});
}

bool decode(std::string_view name, nb::handle payloads_array, size_t parts, nb::handle x_array,
            std::string_view dtype_name) {
  const CodecKernels& codec = codec_named(name);
  const DType dtype = float_named(dtype_name);
  const Memory payloads(payloads_array, PyBUF_SIMPLE), x(x_array, PyBUF_WRITABLE);
  const size_t count = x.size() / dtype.size();
  const Deal deal = deal_for(codec, count, payloads, parts);
  WithoutGil released;
  return codec.decode({payloads.data(), deal, x.data(), dtype.scalar(), count});
}

}  // namespace

void bind_codecs(nb::module_& module) {
  using namespace nb::literals;
  module.def("encode_blocks", encode, "codec"_a, "x"_a, "dtype"_a, "weight"_a, "errors"_a.none(),
             "updated"_a.none(), "key"_a.none(), "payloads"_a, "parts"_a);
  module.def("merge_blocks", merge, "codec"_a, "payloads"_a, "count"_a, "divisor"_a,
             "errors"_a.none(), "updated"_a.none(), "key"_a.none(), "payload"_a);
  module.def("sum_blocks", sum, "codec"_a, "payloads"_a, "parts"_a, "own_part"_a, "own"_a,
             "own_dtype"_a, "weight"_a, "divisor"_a, "out"_a, "out_dtype"_a);
  module.def("decode_blocks", decode, "codec"_a, "payloads"_a, "parts"_a, "x"_a, "dtype"_a);
}

}  // namespace mixcomm
