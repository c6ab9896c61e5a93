// Finds the user's line for a recorded call, by the rule in mixcomm/_tracing/call_sites.py. It
// runs no Python code for that, which would take ten times as long as a small call.
#include "python/call_sites.h"

#include <nanobind/stl/string.h>

#include <map>
#include <unordered_map>

#include "python/library_call.h"
#include "tracing/call_sites.h"

namespace mixcomm {
namespace {

// A program that keeps compiling code must not grow the cache without bound.
constexpr size_t kMostCodes = 1 << 14;

PyObject* libraries;  // call_sites.LIBRARIES

PyFrameObject* as_frame(nb::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

// The value in `libraries` of the innermost package that holds the frame's module, or null.
nb::handle library_of(nb::handle frame) {
  std::string name;
  nb::try_cast(frame.attr("f_globals").attr("get")("__name__"), name);
  for (size_t end = name.size(); end != name.npos; end = name.rfind('.')) {
    name.resize(end);
    if (PyObject* found = PyDict_GetItemString(libraries, name.c_str())) return found;
  }
  return {};
}

// The GIL guards it.
class SiteFinder {
 public:
  uint16_t site_here() {
    if (codes_.size() > kMostCodes) std::exchange(codes_, {});
    nb::handle wrapper;
    const auto own = walk(nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())), wrapper);
    return own ? *own : walk(main_threads_frame(), wrapper).value_or(0);
  }

 private:
  struct Code {
    nb::object kept;
    nb::handle library;
    std::map<std::pair<int, PyObject*>, uint16_t> sites;  // by instruction and wrapper
  };

  // It also finds the innermost `wrapper` on the way, unless there is one already.
  std::optional<uint16_t> walk(nb::object frame, nb::handle& wrapper) {
    static const nb::handle caller = interned("f_back");
    for (; frame && !frame.is_none(); frame = frame.attr(caller)) {
      const std::shared_ptr<Code> code = code_of(frame);
      if (!code->library) return site_in(*code, frame, wrapper);
      if (!wrapper && nb::len(code->library)) wrapper = code->library;
    }
    return std::nullopt;
  }

  // Shared, since an allocation may run a finalizer, and that may make a call.
  std::shared_ptr<Code> code_of(nb::handle frame) {
    const nb::object object =
        nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(as_frame(frame))));
    if (const auto found = codes_.find(object.ptr()); found != codes_.end()) return found->second;
    const auto code = std::make_shared<Code>(Code{object, library_of(frame), {}});
    return codes_[object.ptr()] = code;
  }

  static uint16_t site_in(Code& code, nb::handle frame, nb::handle wrapper) {
    // Finding an instruction's line takes time in proportion to the length of its function.
    static const nb::handle instruction = interned("f_lasti");
    const std::pair key(nb::cast<int>(frame.attr(instruction)), wrapper.ptr());
    if (const auto found = code.sites.find(key); found != code.sites.end()) return found->second;
    const nb::bytes file(code.kept.attr("co_filename").attr("encode")("utf-8", "replace"));
    const CallSite site{file.c_str(), PyFrame_GetLineNumber(as_frame(frame)),
                        wrapper ? nb::cast<std::string>(wrapper) : ""};
    return code.sites[key] = per_process<CallSites>().number_of(site);
  }

  nb::object main_threads_frame() {
    if (!main_thread_) {
      main_thread_ = nb::module_::import_("threading").attr("main_thread")().attr("ident");
    }
    const nb::object frames = nb::handle(PySys_GetObject("_current_frames"))();
    return nb::borrow(PyDict_GetItem(frames.ptr(), main_thread_.ptr()));
  }

  std::unordered_map<PyObject*, std::shared_ptr<Code>> codes_;
  nb::object main_thread_;
};

}  // namespace

void AtCallSite::enter() {
  Origin origin = Origin::here();
  if (origin.site) return;  // This is a step of another call.
  origin.site = per_process<SiteFinder>().site_here();
  origin.is_async |= in_background_thread();
  scope_.emplace(origin);
}

void bind_call_sites(nb::module_& module) {
  const nb::module_ rule = nb::module_::import_("mixcomm._tracing.call_sites");
  libraries = nb::object(rule.attr("LIBRARIES")).release().ptr();
  module.def("call_site", [](uint16_t number) {
    const CallSite site = per_process<CallSites>().at(number);
    return number ? site.file + ":" + std::to_string(site.line) : "";
  });
}

}  // namespace mixcomm
