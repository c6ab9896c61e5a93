#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "python/library_call.h"

namespace mixcomm {
namespace {

using namespace nb::literals;

std::shared_ptr<Group> make_world(const std::vector<int>& sockets, int rank, double timeout) {
  std::vector<int> ranks(sockets.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return make_fork_safe<Group>(make_fork_safe<ControlMesh>(sockets), 0, std::move(ranks), rank,
                               Seconds(timeout));
}

// For a rank that joins a running job. It has no links yet.
std::shared_ptr<Group> make_joined(uint64_t id, std::vector<int> world_ranks, int rank,
                                   double timeout) {
  const std::vector<int> sockets(world_ranks.at(rank) + 1, -1);
  return make_fork_safe<Group>(make_fork_safe<ControlMesh>(sockets), id, std::move(world_ranks),
                               rank, Seconds(timeout));
}

std::shared_ptr<ControlMesh> mesh_of(Group& group) {
  std::shared_ptr<ControlMesh> mesh = group.channel().mesh();
  if (!mesh) group.raise();
  return mesh;
}

void bind_vote(nb::module_& module) {
  nb::class_<Vote::Tally>(module, "Tally")
      .def_ro("members", &Vote::Tally::members)
      .def_ro("unanimous", &Vote::Tally::unanimous)
      .def_ro("has_withdrawn", &Vote::Tally::has_withdrawn)
      .def_ro("has_quorum", &Vote::Tally::has_quorum)
      .def_ro("live", &Vote::Tally::live)
      .def_ro("absent", &Vote::Tally::absent);
  nb::class_<Vote>(module, "Vote")
      .def("cast", &Vote::cast)
      .def("suspect", &Vote::suspect)
      .def("dismiss", &Vote::dismiss)
      .def("withdraw", &Vote::withdraw)
      .def("wait", [](Vote& vote, Seconds limit) {
        WithoutGil released;
        return vote.wait(limit);
      });
}

void fail(Group& group, nb::handle error, const std::string& preface, bool seen) {
  if (group.inherited_by_fork()) return;
  Failure failure = failure_in(error);
  failure.message.insert(0, preface);
  if (failure.cause == Failure::Cause::Mismatch && preface.empty()) {
    const WithoutGil released;
    group.fail_for_mismatch(failure);
  } else {
    group.fail(std::move(failure));
  }
  if (seen) group.failure().mark_seen();
}

std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes to_bytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

std::optional<nb::bytes> get_value(Group& group, const std::string& key, bool wait) {
  std::optional<WithoutGil> released;
  if (wait) released.emplace();
  const std::optional<std::string> value = group.messenger().get(key, wait);
  released.reset();
  return value ? std::optional(to_bytes(*value)) : std::nullopt;
}

nb::tuple receive_message(Group& group, int from) {
  Messenger::Message message;
  {
    WithoutGil released;
    message = group.messenger().receive(from);
  }
  const auto fd = message.attachment ? std::optional(message.attachment.release()) : std::nullopt;
  return nb::make_tuple(to_bytes(message.bytes), fd);
}

nb::object call_library_from_python(Group& group, std::string_view backend, bool cancellable,
                                    nb::callable body) {
  nb::object result;
  {
    WithoutGil released;
    call_library(group, backend_named(backend), cancellable, kGraceTime, [&] { result = body(); });
  }
  return result;
}

}  // namespace

void bind_control(nb::module_& module) {
  module.def("outside_majority", outside_majority);
  bind_vote(module);
  nb::class_<Group>(module, "Group")
      .def_static("world", make_world)
      .def_static("joined", make_joined)
      .def("add_link", [](Group& group, int world_rank,
                          int socket) { mesh_of(group)->add_peer(world_rank, socket); })
      .def("hold_listener", [](Group& group, int socket) { mesh_of(group)->hold_listener(socket); })
      .def("note_host",
           [](Group& group, int world_rank, std::string host, const Endpoints& endpoints) {
             mesh_of(group)->locations().note_host(world_rank, std::move(host), endpoints);
           })
      .def("make_successor", &Group::make_successor)
      .def_prop_ro("id", [](Group& group) { return group.channel().id(); })
      .def_prop_ro("formation_vote",
                   [](Group& group) -> Vote& { return group.vote(Vote::Subject::Formation); })
      .def_prop_ro("successor_vote",
                   [](Group& group) -> Vote& { return group.vote(Vote::Subject::Successor); })
      .def(
          "watch_heartbeats",
          [](Group& group, Seconds limit, bool required) {
            group.membership().watch_heartbeats(limit, required);
          },
          "limit"_a, "required"_a)
      .def("silent_ranks", [](Group& group) { return group.membership().silent_ranks(); })
      .def("announce_closing", [](Group& group) { group.membership().announce_closing(); })
      .def("note", [](Group& group, std::string_view topic,
                      std::string_view text) { group.recorder().note(topic, text); })
      .def_prop_ro("is_closed", &Group::is_closed_to_calls)
      .def("make_child", &Group::make_child, "id"_a, "world_ranks"_a, "rank"_a,
           "timeout"_a = nb::none())
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("world_ranks", &Group::world_ranks)
      .def_prop_rw(
          "timeout", [](Group& group) { return group.watchdog().timeout().count(); },
          [](Group& group, double seconds) { group.watchdog().set_timeout(Seconds(seconds)); })
      .def_prop_ro("failed", &Group::failed)
      .def("check", &Group::check)
      .def("fail", fail, "error"_a, "preface"_a = "", "seen"_a = false)
      .def("abort",
           [](Group& group, const std::string& reason) {
             if (!group.inherited_by_fork()) group.abort(reason);
           })
      .def("mark_affected", [](Group& group) { group.failure().mark_affected(); })
      .def("link_to", [](Group& group, Group& other) { group.failure().link_to(other.failure()); })
      .def("refuse_if_unusable", &Group::refuse_if_unusable)
      .def("refuse_forked_child", &Group::refuse_forked_child)
      .def("is_closing",
           [](Group& group, int rank) { return group.presence(rank) != Presence::Here; })
      .def("has_left",
           [](Group& group, int rank) { return group.presence(rank) == Presence::Left; })
      .def("call_library", call_library_from_python)
      .def(
          "set_value",
          [](Group& group, const std::string& key, const nb::bytes& value, std::optional<int> to) {
            group.messenger().set(key, from_bytes(value), to);
          },
          "key"_a, "value"_a, "to"_a = nb::none())
      .def("get_value", get_value)
      .def(
          "send_message",
          [](Group& group, int to, const nb::bytes& bytes, std::optional<int> fd) {
            group.messenger().send(
                to, {from_bytes(bytes), fd ? Descriptor::duplicate(*fd) : Descriptor()});
          },
          "to"_a, "message"_a, "fd"_a = nb::none())
      .def("receive_message", receive_message);
}

}  // namespace mixcomm
