#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "control/group.h"
#include "python/python.h"

namespace mixcomm {

void bind_control(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Group>(module, "Group")
      .def_static("world",
                  [](const std::vector<int>& sockets, int rank, double timeout) {
                    std::vector<int> ranks(sockets.size());
                    for (int i = 0; i < std::ssize(ranks); ++i) ranks[i] = i;
                    return make_fork_safe<Group>(make_fork_safe<Channel>(sockets), 0,
                                                 std::move(ranks), rank, Seconds(timeout));
                  })
      .def("make_child", &Group::make_child)
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("world_ranks", &Group::world_ranks)
      .def("check", &Group::check)
      .def("fail",
           [](Group& group, std::string message, std::vector<int> ranks) {
             group.fail({Failure::Kind::Other, std::move(ranks), std::move(message)});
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
          nb::gil_scoped_release released;
          note = group.receive_note(from);
        }
        return nb::make_tuple(
            nb::bytes(note.bytes.data(), note.bytes.size()),
            note.attachment ? std::optional(note.attachment.release()) : std::nullopt);
      });
}

}  // namespace mixcomm
