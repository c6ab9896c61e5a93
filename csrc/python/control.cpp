#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "control/group.h"
#include "control/interrupts.h"
#include "python/python.h"

namespace mixcomm {

void bind_control(nb::module_& module) {
  using namespace nb::literals;
  module.def("count_interrupts", count_interrupts);
  nb::class_<Group::TransferWatch>(module, "TransferWatch");
  nb::class_<Group>(module, "Group")
      .def_static("world",
                  [](const std::vector<int>& sockets, int rank, double timeout) {
                    std::vector<int> ranks(sockets.size());
                    for (int i = 0; i < std::ssize(ranks); ++i) ranks[i] = i;
                    return make_fork_safe<Group>(make_fork_safe<ControlMesh>(sockets), 0,
                                                 std::move(ranks), rank, Seconds(timeout));
                  })
      .def("make_child", &Group::make_child, "id"_a, "world_ranks"_a, "rank"_a,
           "timeout"_a = nb::none())
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("world_ranks", &Group::world_ranks)
      .def("check", &Group::check)
      .def("fail",
           [](Group& group, std::string_view kind, std::string message, std::vector<int> ranks) {
             const auto found = std::ranges::find(Failure::kErrorClasses, kind);
             group.fail({static_cast<Failure::Kind>(found - Failure::kErrorClasses),
                         std::move(ranks), std::move(message)});
           })
      .def_prop_ro("failed", &Group::failed)
      .def("refuse_if_unusable", &Group::refuse_if_unusable)
      .def("refuse_forked_child", &Group::refuse_forked_child)
      .def("set_uncancellable", &Group::set_uncancellable)
      .def("is_closing",
           [](Group& group, int rank) { return group.presence(rank) != Group::Presence::Here; })
      .def("has_left",
           [](Group& group, int rank) { return group.presence(rank) == Group::Presence::Left; })
      .def(
          "watch_transfer",
          [](Group& group, std::string description, std::vector<int> peers) {
            return make_fork_safe<Group::TransferWatch>(
                group, StalledTransfer{std::move(description), std::move(peers)});
          },
          nb::keep_alive<0, 1>())
      .def("post_notice",
           [](Group& group, const std::string& key, const nb::bytes& value) {
             group.post_notice(key, std::string(value.c_str(), value.size()));
           })
      .def("read_notice",
           [](Group& group, const std::string& key, bool wait) -> std::optional<nb::bytes> {
             std::optional<std::string> value;
             {
               WithoutGil released;
               value = group.read_notice(key, wait);
             }
             if (!value) return std::nullopt;
             return nb::bytes(value->data(), value->size());
           })
      .def("abort",
           [](Group& group, const std::string& reason) {
             if (!group.inherited_by_fork()) group.abort(reason);
           })
      .def(
          "send_note",
          [](Group& group, int to, const nb::bytes& bytes, std::optional<int> fd) {
            group.send_note(to, {std::string(bytes.c_str(), bytes.size()),
                                 fd ? Descriptor::duplicate(*fd) : Descriptor()});
          },
          "to"_a, "note"_a, "fd"_a = nb::none())
      .def("receive_note", [](Group& group, int from) {
        Group::Note note;
        {
          WithoutGil released;
          note = group.receive_note(from);
        }
        return nb::make_tuple(
            nb::bytes(note.bytes.data(), note.bytes.size()),
            note.attachment ? std::optional(note.attachment.release()) : std::nullopt);
      });
}

}  // namespace mixcomm
