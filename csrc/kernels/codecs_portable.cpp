#include "kernels/isa_portable.h"
// The loops come second, since they need the width of a vector.
#include "kernels/codec_loops.h"
#include "kernels/kernels.h"

namespace mixcomm {

const CodecKernels* find_portable_codec(std::string_view name) {
  return find_codec_on<Portable>(name);
}

const CodecKernels* find_codec(std::string_view name) {
#if defined(__x86_64__)
  if (&kernels() != &kPortableKernels) return find_avx2_codec(name);
#endif
  return find_portable_codec(name);
}

}  // namespace mixcomm
