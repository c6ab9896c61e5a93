#include "kernels/isa_avx2.h"
// The loops come second, since they need the width of a vector.
#include "kernels/codec_loops.h"

namespace mixcomm {

const CodecKernels* find_avx2_codec(std::string_view name) { return find_codec_on<Avx2>(name); }

}  // namespace mixcomm
