#include "control/condition.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <memory>

#include "control/mesh.h"

namespace mixcomm {

Condition condition_of(pid_t process) {
  const std::string folder = "/proc/" + std::to_string(process) + "/task";
  const std::string_view name = ControlMesh::kThreadName;
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(opendir(folder.c_str()), closedir);
  while (const dirent* thread = threads ? readdir(threads.get()) : nullptr) {
    const std::string path = folder + "/" + thread->d_name + "/stat";
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::string stat(64, '\0');  // It begins with the thread's id, name and state.
    if (read(file.get(), stat.data(), stat.size()) <= 0 || stat.find(name) == stat.npos) continue;
    const char state = stat[stat.find(name) + name.size() + 2];  // After ") ".
    if (state == 'T' || state == 't') return Condition::Stopped;
    if (state == 'R') return Condition::Starved;
  }
  return Condition::Silent;
}

std::string describe(Condition condition, const std::string& host) {
  switch (condition) {
    case Condition::Stopped:
      return "stopped by a signal or a debugger";
    case Condition::Starved:
      return "ready to run, but starved of CPU on " + host;
    case Condition::Unreachable:
      return "the host " + host + " is down, or the network has cut it off or is overloaded";
    default:
      return "perhaps stopped or starved of CPU, since the host " + host + " is up";
  }
}

}  // namespace mixcomm
