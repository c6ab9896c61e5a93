#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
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

void fail(Group& group, std::string_view error_class, std::string message, std::vector<int> ranks,
          bool seen) {
  if (group.inherited_by_fork()) return;
  const auto found = std::ranges::find(Failure::kErrorClasses, error_class);
  group.fail({static_cast<Failure::Kind>(found - Failure::kErrorClasses), std::move(ranks),
              std::move(message)});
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
  nb::class_<Group>(module, "Group")
      .def_static("world", make_world)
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
      .def("fail", fail, "error_class"_a, "message"_a, "world_ranks"_a, "seen"_a = false)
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
      .def("set_value",
           [](Group& group, const std::string& key, const nb::bytes& value) {
             group.messenger().set(key, from_bytes(value));
           })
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
