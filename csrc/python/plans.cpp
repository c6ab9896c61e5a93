#include "python/plans.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/calls.h"
#include "python/tensors.h"
#include "python/work.h"

namespace mixcomm {
namespace {

// Backends by the most bytes that each gets, and null for one that is not running. The last has
// no limit. The engine keeps them alive.
using Route = std::vector<std::pair<std::optional<size_t>, Backend*>>;

Backend* backend_for(const Route& route, const Signature& call) {
  const size_t bytes = call.count * call.dtype.size();
  return std::ranges::find_if(
             route, [&](const auto& range) { return bytes <= range.first.value_or(SIZE_MAX); })
      ->second;
}

std::shared_ptr<Request> submit(Engine& engine, Call& call, Backend& backend) {
  return submit_to(*engine.queue(), [&] { return engine.submit(std::move(call), backend); });
}

class Routed : public Plan {
 public:
  Routed(const Call& first, Route route)
      : signature_(first.signature),
        writes_(first.out.has_value()),
        reads_(first.in.has_value()),
        route_(std::move(route)) {}

 protected:
  // Completes `operands.call`, and returns its backend if that is running.
  Backend* prepare(Engine& engine, Operands& operands) const {
    Call& call = operands.call;
    call.signature = signature_;
    if (!writes_) call.out.reset();
    if (!reads_) call.in.reset();
    set_sizes(call, *engine.group(), operands.counts, operands.recv_counts);
    return backend_for(route_, call.signature);
  }

 private:
  const Signature signature_;
  const bool writes_, reads_;
  const Route route_;
};

class Collective final : public Routed {
 public:
  Collective(const Call& first, Route route, bool async)
      : Routed(first, std::move(route)), async_(async) {}

  nb::object run(Engine& engine, Operands& operands) const override {
    Call& call = operands.call;
    Backend* backend = prepare(engine, operands);
    if (!backend) return {};
    if (async_) {
      keep_tensors(call, operands.tensors);
      return nb::cast(Work{submit(engine, call, *backend), nb::borrow(operands.communicator)});
    }
    {
      const WithoutGil released;
      engine.run(call, *backend);
    }
    return nb::none();
  }

 private:
  static void keep_tensors(Call& call, std::span<PyObject* const> tensors) {
    if (call.out) call.out->owner = keep_memory_alive(tensors.front());
    if (call.in && !(call.out && tensors.size() == 1)) {
      call.in->owner = keep_memory_alive(tensors.back());
    }
  }

  const bool async_;
};

// A collective that a GPU library takes on the program's tensors as they are.
class Launch final : public Routed {
 public:
  // `launch` queues the call and returns its request. It takes the tensors, and for an all_to_all
  // then the counts received and sent.
  Launch(const Call& first, Route route, Backend& backend, nb::handle launch, bool async)
      : Routed(first, std::move(route)),
        backend_(backend),
        launch_(keep_alive(launch)),
        async_(async) {}

  nb::object run(Engine& engine, Operands& operands) const override {
    Call& call = operands.call;
    if (prepare(engine, operands) != &backend_) return {};
    const Op op = call.signature.op;
    if (op != Op::AllToAll && !call.counts.empty()) return {};
    if (call.signature.count == 0 && call.counts.empty()) return {};
    if (clobbers_input(call, *engine.group())) return {};

    call.signature.backend = backend_.id();
    nb::object request;
    const auto launch = [&] {
      const nb::handle function = object_in(launch_), out = operands.tensors.front(),
                       in = operands.tensors.back();
      request =
          op == Op::AllToAll ? function(out, in, call.recv_counts, call.counts) : function(out, in);
    };
    {
      const WithoutGil released;
      engine.run(call, [&] { in_python(*engine.group(), launch); }, Queue::Kind::Inline);
    }
    backend_.count(call);
    if (!async_) return nb::none();
    return nb::cast(
        Work{nb::cast<Request&>(request).shared_from_this(), nb::borrow(operands.communicator)});
  }

 private:
  Backend& backend_;
  const std::shared_ptr<void> launch_;
  const bool async_;
};

class AllReduceMany final : public Plan {
 public:
  AllReduceMany(Reduction reduction, size_t bucket_bytes, Route route, bool async)
      : reduction_(reduction),
        bucket_bytes_(bucket_bytes),
        route_(std::move(route)),
        async_(async) {}

  nb::object run(Engine& engine, Operands& operands) const override {
    std::vector<Call> calls =
        fuse(operands.tensors[0], reduction_, bucket_bytes_, [](size_t) { return std::nullopt; });
    const auto backend = [&](const Call& call) { return backend_for(route_, call.signature); };
    if (calls.empty() || !std::ranges::all_of(calls, backend)) return {};
    if (async_) {
      std::vector<std::shared_ptr<Request>> requests;
      for (Call& call : calls) requests.push_back(submit(engine, call, *backend(call)));
      return nb::cast(Work{Request::all_of(engine.group(), std::move(requests)),
                           nb::borrow(operands.communicator)});
    }
    const auto run_all = [&] {
      for (Call& call : calls) engine.run(call, *backend(call));
    };
    {
      const WithoutGil released;
      engine.refuse_if_unusable();
      calls.size() == 1 ? run_all() : engine.queue()->run(run_all, Queue::Kind::Task);
    }
    return nb::none();
  }

 private:
  const Reduction reduction_;
  const size_t bucket_bytes_;
  const Route route_;
  const bool async_;
};

// Sends and receives. Their backend does not depend on their size.
class Transfers : public Plan {
 public:
  Transfers(Backend& backend, bool async) : backend_(backend), async_(async) {}

 protected:
  nb::object post(std::vector<Transfer> transfers, nb::handle communicator,
                  bool returns_sender) const {
    std::shared_ptr<Request> request;
    {
      const ReleaseDropped afterwards;
      const WithoutGil released;
      request = backend_.post(std::move(transfers), async_);
      if (!async_) {
        const CallRecorder::Waiting waiting(request->group().recorder());
        request->wait();
      }
    }
    if (async_) return nb::cast(Work{std::move(request), nb::borrow(communicator), returns_sender});
    return nb::none();
  }

  Backend& backend_;
  const bool async_;
};

class Message final : public Transfers {
 public:
  Message(bool sending, int peer, int tag, Backend& backend, bool async)
      : Transfers(backend, async), sending_(sending), peer_(peer), tag_(tag) {}

  nb::object run(Engine&, Operands& operands) const override {
    Transfer transfer{sending_, peer_, tag_, std::move(*operands.call.in)};
    // A library may go on using the memory of a transfer that has failed.
    if (async_ || backend_.is_library()) {
      transfer.buffer.owner = keep_memory_alive(operands.tensors[0]);
    }
    if (async_) {
      std::vector<Transfer> transfers;
      transfers.push_back(std::move(transfer));
      return post(std::move(transfers), operands.communicator, !sending_);
    }
    int peer;
    {
      const ReleaseDropped afterwards;
      const WithoutGil released;
      peer = backend_.run_transfer(transfer);
    }
    return sending_ ? nb::none() : nb::object(nb::int_(peer));
  }

 private:
  const bool sending_;
  const int peer_, tag_;
};

class Exchange final : public Transfers {
 public:
  using Transfers::Transfers;

  nb::object run(Engine& engine, Operands& operands) const override {
    const nb::handle sends = operands.tensors[0], receives = operands.tensors[1];
    std::vector<Transfer> transfers;
    transfers.reserve(nb::len(sends) + nb::len(receives));
    for (const bool sending : {false, true}) {
      for (const nb::handle pair : sending ? sends : receives) {
        if (!add(transfers, sending, pair, *engine.group())) return {};
      }
    }
    return transfers.empty() ? nb::object()
                             : post(std::move(transfers), operands.communicator, false);
  }

 private:
  // False unless `pair` is a plain tensor and a peer that every backend takes.
  bool add(std::vector<Transfer>& transfers, bool sending, nb::handle pair,
           const Group& group) const {
    if (!is_list_or_tuple(pair) || nb::len(pair) != 2) return false;
    const nb::object tensor = pair[0];
    Buffer buffer;
    int peer;
    if (!read_plain_tensor(tensor.ptr(), buffer) || (buffer.readonly && !sending) ||
        !nb::try_cast(pair[1], peer, false) || peer < 0 || peer >= group.size() ||
        (peer == group.rank() && backend_.is_library())) {
      return false;
    }
    buffer.owner = keep_memory_alive(tensor);
    transfers.push_back({sending, peer, 0, std::move(buffer)});
    return true;
  }
};

template <class Kind, class... Arguments>
Planned planned(nb::object result, Arguments&&... arguments) {
  return {std::make_shared<Kind>(std::forward<Arguments>(arguments)...), std::move(result)};
}

}  // namespace

void bind_plans(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Planned>(module, "Plan")
      .def_static(
          "collective",
          [](nb::object result, const Call& call, Route route, bool async) {
            return planned<Collective>(result, call, std::move(route), async);
          },
          "result"_a.none(), "call"_a, "route"_a, "async_op"_a)
      .def_static(
          "launch",
          [](nb::object result, const Call& call, Route route, Backend& backend,
             nb::callable launch, bool async) {
            return planned<Launch>(result, call, std::move(route), backend, launch, async);
          },
          "result"_a.none(), "call"_a, "route"_a, "backend"_a, "launch"_a, "async_op"_a)
      .def_static(
          "all_reduce_many",
          [](nb::object result, std::string_view op, size_t bucket_bytes, Route route, bool async) {
            return planned<AllReduceMany>(result, parse<Reduction>(kReductionNames, op),
                                          bucket_bytes, std::move(route), async);
          },
          "result"_a.none(), "op"_a, "bucket_bytes"_a, "route"_a, "async_op"_a)
      .def_static(
          "message",
          [](nb::object result, bool sending, std::optional<int> peer, int tag, Backend& backend,
             bool async) {
            return planned<Message>(result, sending, peer.value_or(Transfer::kAnyPeer), tag,
                                    backend, async);
          },
          "result"_a.none(), "sending"_a, "peer"_a.none(), "tag"_a, "backend"_a, "async_op"_a)
      .def_static(
          "exchange",
          [](nb::object result, Backend& backend, bool async) {
            return planned<Exchange>(result, backend, async);
          },
          "result"_a.none(), "backend"_a, "async_op"_a);
}

}  // namespace mixcomm
