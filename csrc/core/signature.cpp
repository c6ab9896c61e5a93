#include "core/signature.h"

namespace mixcomm {

std::string describe_elements(DType dtype, uint64_t count) {
  return dtype.name() + "[" + std::to_string(count) + "]";
}

std::string Signature::describe() const {
  std::string text = name_in(kOpNames, op);
  if (rejected) return text + ", rejected for a bad argument";
  text += "(";
  if (op == Op::AllToAll && counts_digest != 0) {
    text += dtype.name() + ", with counts";
  } else if (op > Op::Barrier) {
    text += describe_elements(dtype, count);
    const char* digested = op == Op::AllReduce ? ", fused from list #" : ", uneven counts #";
    if (counts_digest != 0) text += digested + std::to_string(counts_digest);
  }
  if (reduction != Reduction::None) text += ", op=" + name_in(kReductionNames, reduction);
  if (root != kNoRoot) text += ", root=" + std::to_string(root);
  text += ")";
  if (backend != BackendId::None) text += " on " + backend_info(backend).name;
  return text;
}

}  // namespace mixcomm
