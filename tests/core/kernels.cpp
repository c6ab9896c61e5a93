// Prints a hash of each kernel's results on seeded inputs. The Python tests check the results on
// the machine that runs them; scripts/test-aarch64 requires the same hashes on another processor.
#include "kernels/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "core/hash.h"
#include "kernels/adam.h"
#include "kernels/codecs.h"
#include "tracing/origin.h"

namespace mixcomm {
namespace {

using enum Scalar;
using Bytes = std::vector<std::byte>;

// Many whole vectors and blocks, and then a part of each.
constexpr size_t kBlocks = 24, kCount = (kBlocks - 1) * kCodecBlock + 37;

std::mt19937_64 draw;

size_t bytes_of(Scalar scalar) { return kCount * DType(scalar).size(); }

// As floats, these include NaNs and subnormals.
Bytes any_bits(size_t size) {
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(draw());
  return bytes;
}

// Between -1 and 1, with some zeros.
std::vector<float> floats() {
  std::vector<float> values(kBlocks * kCodecBlock);
  for (float& value : values) value = draw() % 8 ? static_cast<int32_t>(draw()) * 0x1p-31f : 0;
  return values;
}

const Conversions& conversions(Scalar scalar) {
  return scalar == Float16 ? kernels().float16 : kernels().bfloat16;
}

Bytes floats_as(Scalar scalar) {
  const std::vector<float> values = floats();
  const std::byte* from = std::as_bytes(std::span(values)).data();
  Bytes bytes(from, from + bytes_of(scalar));
  if (scalar != Float32) conversions(scalar).narrow(bytes.data(), from, kCount, 1);
  return bytes;
}

// Processors differ in the sign and the payload of the NaNs that they make.
template <class Bits>
void unify_nans(Bytes& bytes, Bits infinity) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits;
    std::memcpy(&bits, &bytes[at], sizeof bits);
    if (static_cast<Bits>(bits << 1) >> 1 > infinity) std::memset(&bytes[at], 0xff, sizeof bits);
  }
}

template <class Range>
void print(const std::string& what, const Range& values, Scalar scalar = Opaque) {
  const auto view = std::as_bytes(std::span(values));
  Bytes bytes(view.begin(), view.end());
  if (scalar == Float16) unify_nans<uint16_t>(bytes, 0x7c00);
  if (scalar == BFloat16) unify_nans<uint16_t>(bytes, 0x7f80);
  if (scalar == Float32 || scalar == Complex64) unify_nans<uint32_t>(bytes, 0x7f800000);
  if (scalar == Float64 || scalar == Complex128) unify_nans(bytes, uint64_t{0x7ff} << 52);
  std::printf("%s: %016lx\n", what.c_str(), hash_of(bytes));
}

void reduce(Scalar scalar) {
  const size_t size = bytes_of(scalar);
  const Bytes a = any_bits(size), b = any_bits(size), c = any_bits(size);
  const std::byte* sources[] = {a.data(), b.data(), c.data()};
  for (size_t i = 0; i < std::size(kReductionNames); ++i) {
    const Reducer reducer = kernels().find_reducer(scalar, static_cast<Reduction>(i));
    if (!reducer) continue;
    Bytes out(size);
    reducer({sources, 3, size, out.data()});
    print(DType(scalar).name() + " " + std::string(kReductionNames[i]), out, scalar);
  }
}

void convert(Scalar scalar) {
  const std::string name = DType(scalar).name();
  Bytes narrow = any_bits(bytes_of(scalar)), wide(bytes_of(Float32));
  print(name + " largest", std::array{kernels().largest_magnitude(narrow.data(), kCount)});
  conversions(scalar).widen(wide.data(), narrow.data(), kCount, 0.3f);
  print(name + " widen", wide, Float32);
  conversions(scalar).narrow(narrow.data(), wide.data(), kCount, 3);
  print(name + " narrow", narrow, scalar);
}

void compress(std::string_view codec_name, Scalar scalar) {
  const std::string name = std::string(codec_name) + " of " + DType(scalar).name();
  const CodecKernels& codec = *find_codec(codec_name);
  const Deal deal{1, kBlocks * codec.block_bytes};
  const std::vector<float> errors = floats();
  alignas(kCacheLine) float updated[kBlocks * kCodecBlock]{};
  // The payloads of a rank that rounds to nearest, stochastically, and with error feedback.
  const Rounding roundings[] = {{}, {nullptr, nullptr, 7}, {errors.data(), updated, {}}};
  Bytes x = floats_as(scalar), out(x.size()), payloads(3 * deal.stride), merged(deal.stride);
  for (std::byte* payload = payloads.data(); const Rounding& rounding : roundings) {
    codec.encode({x.data(), scalar, kCount, 0.7f, rounding, payload, deal});
    payload += deal.stride;
  }
  print(name + " encode", payloads);
  print(name + " errors", updated);
  const Deal from_all{3, deal.stride};
  codec.sum({payloads.data(), from_all, 1, x.data(), scalar, 0.7f, kCount, 3, out.data(), scalar});
  print(name + " sum", out);
  codec.merge({payloads.data(), from_all, kCount, 3, roundings[2], merged.data()});
  print(name + " merge", merged);
  const bool finite = codec.decode({merged.data(), deal, out.data(), scalar, kCount});
  print(name + " decode", out);

  std::fill_n(x.begin(), 4, std::byte{0xff});  // a NaN in every type
  codec.encode({x.data(), scalar, kCount, 1, {}, merged.data(), deal});
  print(name + " finite",
        std::array{finite, codec.decode({merged.data(), deal, out.data(), scalar, kCount})});
}

void optimize(Scalar scalar) {
  const std::string name = "adam on " + DType(scalar).name();
  const AdamKernels& adam = adam_kernels();
  Bytes gradients = floats_as(scalar), parameters = floats_as(scalar);
  std::vector<float> values(kCount), momentum = floats(), variance = floats(), remainder(kCount);
  for (float& value : variance) value = std::abs(value);
  const Gradient gradient{gradients.data(), scalar, 3, 0.7f};
  const Moments moments{momentum.data(), variance.data(), 1e-8f, scalar == Float32};
  const Weights weights{parameters.data(), scalar, remainder.data(), 0.01f, 0.99f};

  std::vector squares = {adam.sum_squares(gradient, kCount), adam.copy_gradient(gradient, values)};
  adam.exact_step(values, moments, 0.1, 0.001, weights);
  squares.push_back(adam.local_update(gradient, moments, 0.9f, 2, values));
  adam.frozen_step(values, moments, weights);
  const std::vector<int64_t> blocks = {0, 5};
  uint8_t found[2];
  adam.find_first_gradients(values.data(), variance.data(), blocks, found);
  adam.mask_unused(values.data(), variance.data(), blocks);
  adam.descend(values, weights);
  print(name + " squares", squares);
  print(name + " first gradients", found);
  print(name + " momentum", momentum);
  print(name + " variance", variance);
  print(name + " remainder", remainder, Float32);
  print(name + " weights", parameters, scalar);
}

}  // namespace
}  // namespace mixcomm

int main() {
  using namespace mixcomm;
  for (int i = int(Bool); i <= int(Complex128); ++i) reduce(static_cast<Scalar>(i));
  for (const Scalar scalar : {Float16, BFloat16}) convert(scalar);
  for (const Scalar scalar : {Float16, BFloat16, Float32}) {
    for (const auto codec : std::span(kCodecNames).subspan(1)) compress(codec, scalar);
    optimize(scalar);
  }
}
