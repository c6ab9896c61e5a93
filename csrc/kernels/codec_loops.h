// The passes of the compressed collectives, for any codec. Each goes through memory once: a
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

// A block of `x`, which is copied to `padded` if it is not whole.
template <class Element>
const std::byte* block_of(const std::byte* x, size_t index, size_t valid, Block& padded) {
  x += index * kCodecBlock * Element::kSize;
  if (valid == kCodecBlock) return x;
  std::memset(padded, 0, sizeof padded);
  return static_cast<std::byte*>(std::memcpy(padded, x, valid * Element::kSize));
}

// Stores the vectors `source(v)` as a block of `x`, and shows `finite` what was kept.
template <class Element, class Source>
[[gnu::always_inline]] inline void store_block(const Source& source, std::byte* x, size_t index,
                                               size_t valid, FiniteCheck& finite) {
  x += index * kCodecBlock * Element::kSize;
  std::byte padded[kCodecBlock * Element::kSize];
  std::byte* const to = valid < kCodecBlock ? padded : x;
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) {
    prefetch_beyond(to, v * kLanes * Element::kSize);
    finite.show(Element::store(to, v, source(v)));
  }
  if (to != x) std::memcpy(x, padded, valid * Element::kSize);
}

template <class Codec>
[[gnu::always_inline]] inline void add_block(Block& total, const std::byte* block) {
  const typename Codec::Reader term{block};
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) total[v] += term[v];
}

// Encodes block `index`, whose vectors are `source(v)`.
template <class Isa, class Codec, class Source>
[[gnu::always_inline]] inline void emit(const Source& source, size_t index, size_t valid,
                                        const Rounding& rounding, std::byte* block) {
  Block values;
  if (Codec::kFeedback && rounding.errors) {
    const float* const errors = rounding.errors + index * kCodecBlock;
    float* const updated = rounding.updated + index * kCodecBlock;
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) values[v] = source(v) + read<Floats>(errors, v);
    fill_from(values, valid, 0);
    Codec::encode(values, valid, block, [&](size_t v, Floats error) {
      prefetch_beyond(errors, v * kVectorBytes);  // here, so that it overlaps the arithmetic
      Isa::store_past_cache(updated + v * kLanes, error);
    });
    for (size_t i = valid; i < kCodecBlock; ++i) updated[i] = 0;
    return;
  }
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) values[v] = source(v);
  fill_from(values, valid, 0);
  if constexpr (requires { &Codec::encode_stochastically; }) {
    if (rounding.key)
      return Codec::encode_stochastically(values, valid, block, Dither(*rounding.key + index));
  }
  Codec::encode(values, valid, block, [](size_t, Floats) {});
}

template <class Isa, class Codec, class Element>
[[gnu::flatten]] void encode_from(const EncodeArgs args) {
  Block padded;
  for_blocks(args.count, [&](size_t index, size_t valid) {
    const std::byte* const x = block_of<Element>(args.x, index, valid, padded);
    const auto source = [&](size_t v) {
      prefetch_beyond(x, v * kLanes * Element::kSize);
      return Element::load(x, v) * args.weight;
    };
    emit<Isa, Codec>(source, index, valid, args.rounding,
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
      emit<Isa, Codec>([&](size_t v) { return sum(v) * reciprocal; }, index, valid, args.rounding,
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
    for (size_t part = 1; part < args.deal.parts; ++part) {
      add_block<Codec>(total, blocks + part * args.deal.stride);
    }
    emit_sum([&](size_t v) { return total[v]; });
  });
  Isa::finish_stores();
}

template <class Isa, class Codec>
[[gnu::flatten]] void sum(const SumArgs& shared_args) {
  const SumArgs args = shared_args;
  const float reciprocal = 1 / args.divisor;
  Block total, padded;
  FiniteCheck unused;
  for_blocks(args.count, [&](size_t index, size_t valid) {
    with_element<Isa>(args.own_scalar, [&]<class E>(E) {
      const std::byte* const own = block_of<E>(args.own, index, valid, padded);
#pragma GCC unroll 8
      for (size_t v = 0; v < kVectors; ++v) total[v] = E::load(own, v) * args.weight;
    });
    for (size_t part = 0; part < args.deal.parts; ++part) {
      if (part == args.own_part) continue;
      add_block<Codec>(total, args.payloads + part * args.deal.stride + index * Codec::kBytes);
    }
    with_element<Isa>(args.out_scalar, [&]<class E>(E) {
      store_block<E>([&](size_t v) { return total[v] * reciprocal; }, args.out, index, valid,
                     unused);
    });
  });
}

template <class Codec, class Element>
[[gnu::flatten]] bool decode_to(const DecodeArgs args) {
  FiniteCheck finite;
  for_blocks(args.count, [&](size_t index, size_t valid) {
    const typename Codec::Reader block{args.payloads + offset_of<Codec>(index, args.deal)};
    // Padding decodes to zero, or to a magnitude that the block has anyway.
    store_block<Element>([&](size_t v) { return block[v]; }, args.x, index, valid, finite);
  });
  return finite.passed();
}

template <class Isa, class Codec>
constexpr CodecKernels kKernelsOf{
    Codec::kBytes,
    [](const EncodeArgs& args) {
      with_element<Isa>(args.scalar, [&]<class E>(E) { encode_from<Isa, Codec, E>(args); });
    },
    merge<Isa, Codec>,
    sum<Isa, Codec>,
    [](const DecodeArgs& args) {
      return with_element<Isa>(args.scalar, [&]<class E>(E) { return decode_to<Codec, E>(args); });
    },
};

template <class Isa>
const CodecKernels* find_codec_on(std::string_view name) {
  if (name == "1bit") return &kKernelsOf<Isa, OneBit<Isa>>;
  if (name == "int4") return &kKernelsOf<Isa, Linear<Isa, 4>>;
  if (name == "int8") return &kKernelsOf<Isa, Linear<Isa, 8>>;
  if (name == "bf16") return &kKernelsOf<Isa, Cast<BFloat16<Isa>>>;
  if (name == "fp16") return &kKernelsOf<Isa, Cast<typename Isa::Float16>>;
  return nullptr;
}

}  // namespace
}  // namespace mixcomm
