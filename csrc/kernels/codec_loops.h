// The three passes of a compressed all-reduce, for any codec. Each goes through memory once: a
// block is loaded, worked on in the cache, and stored.
#pragma once

#include "kernels/codec_formats.h"

namespace mixcomm {
namespace {

// Calls `body(index, valid)` for each block.
template <class Body>
[[gnu::always_inline]] inline void for_blocks(size_t count, const Body& body) {
  for (size_t index = 0; index * kCodecBlock < count; ++index) {
    const size_t left = count - index * kCodecBlock;
    body(index, left < kCodecBlock ? left : kCodecBlock);
  }
}

template <class Codec>
size_t offset_of(size_t index, Deal deal) {
  return index % deal.parts * deal.stride + index / deal.parts * Codec::kBytes;
}

// Encodes block `index`, whose vectors are `source(v)`, plus its errors.
template <class Isa, class Codec, class Source>
[[gnu::always_inline]] inline void emit(const Source& source, size_t index, size_t valid,
                                        Feedback feedback, std::byte* block) {
  float* const errors = Codec::kFeedback ? feedback.errors + index * kCodecBlock : nullptr;
  Block values;
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) {
    values[v] = source(v);
    if constexpr (Codec::kFeedback) {
      prefetch_beyond(errors, v * kVectorBytes);
      const auto residual = read<Floats>(errors, v);
      Isa::store_past_cache(feedback.backup + index * kCodecBlock + v * kLanes, residual);
      values[v] += residual;
    }
  }
  fill_from(values, valid, 0);
  Codec::encode(values, valid, block, errors);
  if constexpr (Codec::kFeedback) {
    for (size_t i = valid; i < kCodecBlock; ++i) errors[i] = 0;
  }
}

template <class Isa, class Codec, class Element>
[[gnu::flatten]] void encode_from(const EncodeArgs args) {
  constexpr size_t kBytes = kCodecBlock * Element::kSize;
  std::byte padded[kBytes];
  for_blocks(args.count, [&](size_t index, size_t valid) {
    const std::byte* x = args.x + index * kBytes;
    if (valid < kCodecBlock) {
      std::memset(padded, 0, kBytes);
      x = static_cast<std::byte*>(std::memcpy(padded, x, valid * Element::kSize));
    }
    const auto source = [&](size_t v) {
      prefetch_beyond(x, v * kLanes * Element::kSize);
      return Element::load(x, v) * args.weight;
    };
    emit<Isa, Codec>(source, index, valid, args.feedback,
                     args.payloads + offset_of<Codec>(index, args.deal));
  });
  Isa::finish_stores();
}

template <class Isa, class Codec>
[[gnu::flatten]] void merge(const MergeArgs& shared_args) {
  const MergeArgs args = shared_args;  // a local copy cannot alias the stores
  const float reciprocal = 1 / args.divisor;
  for_blocks(args.count, [&](size_t index, size_t valid) {
    const std::byte* const blocks = args.payloads + index * Codec::kBytes;
    const auto emit_sum = [&](const auto& sum) {
      emit<Isa, Codec>([&](size_t v) { return sum(v) * reciprocal; }, index, valid, args.feedback,
                       args.payload + index * Codec::kBytes);
    };
    const typename Codec::Reader first{blocks};
    if (args.deal.parts == 2) {  // A pair needs no passes of its own.
      const typename Codec::Reader second{blocks + args.deal.stride};
      return emit_sum([&](size_t v) { return first[v] + second[v]; });
    }
    Block total;
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) total[v] = first[v];
    for (size_t source = 1; source < args.deal.parts; ++source) {
      const typename Codec::Reader next{blocks + source * args.deal.stride};
#pragma GCC unroll 8
      for (size_t v = 0; v < kVectors; ++v) total[v] += next[v];
    }
    emit_sum([&](size_t v) { return total[v]; });
  });
  Isa::finish_stores();
}

template <class Codec, class Element>
[[gnu::flatten]] bool decode_to(const DecodeArgs args) {
  constexpr size_t kBytes = kCodecBlock * Element::kSize;
  std::byte padded[kBytes];
  FiniteCheck finite;
  for_blocks(args.count, [&](size_t index, size_t valid) {
    std::byte* const x = args.x + index * kBytes;
    std::byte* const to = valid < kCodecBlock ? padded : x;
    const typename Codec::Reader block{args.payloads + offset_of<Codec>(index, args.deal)};
    // Padding decodes to zero, or to a magnitude that the block has anyway.
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      prefetch_beyond(to, v * kLanes * Element::kSize);
      finite.show(Element::store(to, v, block[v]));
    }
    if (to != x) std::memcpy(x, padded, valid * Element::kSize);
  });
  return finite.passed();
}

template <class Isa, class Codec>
constexpr CodecKernels kKernelsOf{
    Codec::kBytes,
    Codec::kFeedback,
    [](const EncodeArgs& args) {
      with_element<Isa>(args.scalar, [&]<class E>(E) { encode_from<Isa, Codec, E>(args); });
    },
    merge<Isa, Codec>,
    [](const DecodeArgs& args) {
      return with_element<Isa>(args.scalar, [&]<class E>(E) { return decode_to<Codec, E>(args); });
    },
};

template <class Isa>
const CodecKernels* find_codec_on(std::string_view name) {
  if (name == "1bit") return &kKernelsOf<Isa, OneBit<Isa>>;
  if (name == "int8") return &kKernelsOf<Isa, Int8<Isa>>;
  if (name == "bf16") return &kKernelsOf<Isa, Cast<BFloat16<Isa>>>;
  if (name == "fp16") return &kKernelsOf<Isa, Cast<typename Isa::Float16>>;
  return nullptr;
}

}  // namespace
}  // namespace mixcomm
