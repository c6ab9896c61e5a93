// What the backends that are written in Python need from the core.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "kernels/kernels.h"
#include "python/arrays.h"
#include "python/library_call.h"
#include "python/polled.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

// Always writable, since libraries ask for that even of what they only read.
nb::object view_of(const std::byte* data, size_t bytes) {
  static char nothing;
  char* start = bytes ? reinterpret_cast<char*>(const_cast<std::byte*>(data)) : &nothing;
  nb::object view = nb::steal(PyMemoryView_FromMemory(start, bytes, PyBUF_WRITE));
  if (!view.is_valid()) throw nb::python_error();
  return view;
}

// A library's error in a collective often stems from a mismatch, and this rank need not be the odd
// one. The watchdog takes up to this long to say who is, if it has to wait for latecomers.
constexpr Seconds kDiagnosisTime{3};
// No library is known to send longer messages eagerly by default.
constexpr size_t kEagerLimit = 256 << 10;

// Puts a `Backend` that is written in Python under an engine.
class LibraryBackend final : public Backend {
 public:
  // `make_steps` and `post` are callables: see mixcomm/_runtime/library.py. If `direct`, a single
  // message goes to the `post_send` or `post_receive` of `library` instead.
  LibraryBackend(BackendId id, std::shared_ptr<Group> group, nb::handle library,
                 nb::handle make_steps, nb::handle post, bool direct)
      : Backend(id, std::move(group), backend_info(id).stream_ordered ? 0 : kEagerLimit),
        cancellable_(nb::cast<bool>(library.attr("cancellable"))),
        direct_(direct),
        library_(keep_alive(library)),
        make_steps_(keep_alive(make_steps)),
        post_(keep_alive(post)),
        requests_(make_fork_safe<PolledRequests>(group_, id, backend_info(id).stream_ordered)),
        ended_(Request::all_of(group_, {})) {
    ended_->succeed();
  }

  void run(const FlatCall& flat) override {
    const Call& call = flat.call;
    try {
      call_library(*group_, id(), cancellable_, kDiagnosisTime, [&] {
        const nb::object out = call.out ? view_of(flat.out, call.out->bytes()) : nb::none();
        const nb::object in = call.in ? view_of(flat.in, call.in->bytes()) : nb::none();
        object_in(steps_for(call))(out, in);
      });
    } catch (const Interrupt&) {
      call_method("abort");
      throw;
    }
  }

  std::shared_ptr<Request> post(std::vector<Transfer> transfers, bool async) override {
    begin_on_host(transfers, async);
    if (direct_ && transfers.size() == 1) return post_one(transfers, async);
    const auto kept = std::make_shared<std::vector<Transfer>>(std::move(transfers));
    std::vector<std::shared_ptr<Request>> requests;
    try {
      call_library(*group_, id(), true, kGraceTime, [&] {
        const nb::list operations(object_in(post_)(describe(*kept)));
        if (operations.size() != kept->size()) {
          throw std::runtime_error("post must return an operation for each message");
        }
        for (size_t index = 0; index < kept->size(); ++index) {
          PolledRequests::Description description;
          description.transfers.push_back(std::move((*kept)[index]));
          // Those of an exchange are waited for one by one, but must all make progress.
          requests.push_back(
              requests_->add(operations[index], std::move(description), async || kept->size() > 1));
        }
      });
    } catch (...) {
      leak(kept);
      throw;
    }
    return Request::all_of(group_, std::move(requests));
  }

  // For a stream-ordered library, in a collective's turn. `launch` is the call's `Operation`, and
  // `queue` puts it on a stream.
  std::shared_ptr<Request> launch_collective(Engine& engine, nb::handle launch, nb::handle queue) {
    const Signature call = group_->history().last();
    nb::list entries;
    if (auto entry = engine.take_entry()) entries.append(std::move(*entry));
    return watch_and_queue(launch, {{}, {}, call, call.op != Op::Barrier}, queue, entries);
  }

  // The same for sends and receives.
  std::shared_ptr<Request> launch_transfers(Messages sends, Messages receives, nb::handle launch,
                                            nb::handle queue) {
    std::vector<Transfer> transfers = as_transfers(std::move(sends), std::move(receives));
    begin(transfers, false);  // `queue` marks the entries if it takes another stream.
    nb::list entries;
    for (Transfer& transfer : transfers) {
      transfer.buffer.owner.reset();  // `launch` holds the tensors, for as long as it must.
      if (transfer.entry) entries.append(*std::exchange(transfer.entry, std::nullopt));
    }
    std::string text = transfers.size() == 1 ? "" : "exchange";
    return watch_and_queue(launch, {std::move(text), std::move(transfers), {}, true}, queue,
                           entries);
  }

  bool works_in_place(Op) const override { return false; }
  bool is_idle() override { return requests_->is_idle(); }
  void stop_receiving() override { requests_->finish_matched_receives(); }
  void flush() override {
    requests_->flush();
    call_method("flush");
  }
  void stop() override {
    requests_->abandon_all();
    call_method("close");
    const HoldingGil gil;
    steps_.clear();
    library_ = make_steps_ = post_ = keep_alive(nb::none());
  }

 private:
  static constexpr size_t kMostKept = 1024;

  void call_method(const char* name) {
    in_python(*group_, [&] { object_in(library_).attr(name)(); });
  }

  // In this order, since the library may hold up the host. `queue` takes the log's `entries`,
  // which whoever sees the launch end must end.
  std::shared_ptr<Request> watch_and_queue(nb::handle launch, PolledRequests::Description what,
                                           nb::handle queue, nb::handle entries) {
    std::shared_ptr<Request> request = requests_->add(launch, std::move(what), true);
    const WithoutGil released;
    call_library(*group_, id(), cancellable_, kGraceTime, [&] { queue(entries); });
    return request;
  }

  std::shared_ptr<Request> post_one(std::vector<Transfer>& one, bool async) {
    std::shared_ptr<Request> request;
    try {
      call_library(*group_, id(), true, kGraceTime, [&] {
        static const nb::handle send = interned("post_send"), receive = interned("post_receive");
        Transfer& transfer = one[0];
        const nb::handle library = object_in(library_);
        const nb::object data = view_of(transfer.flat.data(), transfer.buffer.bytes());
        const nb::object operation =
            transfer.sending ? library.attr(send)(data, transfer.peer, transfer.tag, transfer.eager)
                             : library.attr(receive)(data, peer_of(transfer), transfer.tag);
        if (transfer.sending && operation.is_none()) {
          transfer.end(*group_, true);
          transfer.buffer.owner.reset();  // That is cheaper while the GIL is held.
          request = ended_;
        } else {
          request = requests_->add(operation, {{}, std::move(one)}, async);
        }
      });
    } catch (...) {
      leak(std::make_shared<std::vector<Transfer>>(std::move(one)));
      throw;
    }
    return request;
  }

  static std::optional<int> peer_of(const Transfer& transfer) {
    return transfer.peer < 0 ? std::nullopt : std::optional(transfer.peer);
  }

  static nb::list describe(const std::vector<Transfer>& transfers) {
    nb::list list;
    for (const Transfer& transfer : transfers) {
      const Buffer& buffer = transfer.buffer;
      list.append(nb::make_tuple(transfer.sending, view_of(transfer.flat.data(), buffer.bytes()),
                                 peer_of(transfer), transfer.tag, transfer.eager,
                                 buffer.dtype.name(), buffer.count));
    }
    return list;
  }

  // Python works out once how to make a kind of call. Counts are too various to keep.
  std::shared_ptr<void> steps_for(const Call& call) {
    Signature kind = call.signature;
    kind.number = 0;
    const std::string key(reinterpret_cast<const char*>(&kind), sizeof kind);
    const bool keep = call.counts.empty();
    if (const auto found = steps_.find(key); keep && found != steps_.end()) return found->second;
    auto steps = keep_alive(object_in(make_steps_)(Call(call)));
    if (steps_.size() >= kMostKept) steps_.clear();
    if (keep) steps_.emplace(key, steps);
    return steps;
  }

  const bool cancellable_, direct_;
  std::shared_ptr<void> library_, make_steps_, post_;
  const std::shared_ptr<PolledRequests> requests_;
  const std::shared_ptr<Request> ended_;  // for all sends that end at once
  std::unordered_map<std::string, std::shared_ptr<void>> steps_;
};

// A buffer's bytes in one piece.
struct Contiguous {
  Buffer buffer;
  Flat flat;
};

void reduce_locally(nb::handle out, nb::handle x, int parts, const std::string& dtype,
                    uint32_t itemsize, std::string_view op) {
  const Memory to(out, PyBUF_WRITABLE), from(x, PyBUF_SIMPLE);
  const Reducer reducer = kernels().find_reducer(DType(dtype, itemsize).scalar(),
                                                 parse<Reduction>(kReductionNames, op));
  require(reducer && from.size() == to.size() * parts, "these memoryviews cannot be reduced");
  std::vector<const std::byte*> sources;
  for (int i = 0; i < parts; ++i) sources.push_back(from.data() + i * to.size());
  WithoutGil released;
  reducer({sources.data(), parts, to.size(), to.data()});
}

}  // namespace

void bind_libraries(nb::module_& module) {
  module.def("register_backend", [](std::string name, bool is_library, bool stream_ordered) {
    return static_cast<int>(register_backend({std::move(name), is_library, stream_ordered}));
  });
  nb::class_<LibraryBackend, Backend>(module, "LibraryBackend")
      .def_static("start",
                  [](Engine& engine, std::string_view name, nb::handle library,
                     nb::handle make_steps, nb::handle post, bool direct) {
                    const auto backend = make_fork_safe<LibraryBackend>(
                        backend_named(name), engine.group(), library, make_steps, post, direct);
                    engine.adopt(backend);
                    return backend;
                  })
      .def("launch_collective", &LibraryBackend::launch_collective)
      .def("launch_transfers", &LibraryBackend::launch_transfers);
  module.def("leak", [](nb::handle object) { object.inc_ref(); });
  module.def("reduce_locally", reduce_locally);
  module.def("spare_cpu_quota", spare_cpu_quota);
  module.def("may_yield", may_yield);

  nb::class_<Contiguous>(module, "Contiguous")
      .def("__init__",
           [](Contiguous* self, const Buffer& buffer) {
             new (self) Contiguous{buffer, Flat::for_reading(buffer)};
           })
      .def("view",
           [](const Contiguous& self) { return view_of(self.flat.data(), self.buffer.bytes()); })
      .def("write_back", [](const Contiguous& self) { self.flat.write_back(self.buffer); });
}

}  // namespace mixcomm
