// Loads a network plugin and calls it as NCCL's proxy does. Usage: nccl_proxy LIBRARY VERSION
//
// It takes a command on each line of its input, as listed in `Proxy::obey`, and answers with "ok"
// and its results, or "error" and NCCL's result. The plugin's log comes as lines that start with
// "log". tests/nccl_plugin/proxy.py is the other end.
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "nccl_plugin/abi.h"

namespace mixcomm::nccl {
namespace {

using Words = std::vector<std::string>;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

void check(Result result) {
  if (result != Result::Success) throw result;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void log(LogLevel level, unsigned long subsystems, const char*, int, const char* format, ...) {
  if (!(subsystems & kLogInit)) return;  // as with NCCL's default NCCL_DEBUG_SUBSYS
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  std::printf("log %s %s\n", level == LogLevel::Warn ? "WARN" : "INFO", text);
}

// Gives every version the latest one's calls, as NCCL does.
template <int kVersion>
Net<12> upgrade(const void* symbol) {
  static Net<kVersion> old;
  old = *static_cast<const Net<kVersion>*>(symbol);
  Net<12> net{};
  net.name = old.name;
  net.devices = old.devices;
  net.get_properties = [](int device, Properties<12>* out) {
    Properties<kVersion> given;
    std::memset(&given, 0xff, sizeof given);
    const Result result = old.get_properties(device, &given);
    out->name = given.name;
    out->memory_types = given.memory_types;
    out->megabits_per_second = given.megabits_per_second;
    out->most_grouped_receives = given.most_grouped_receives;
    out->offload_type = given.offload_type;
    out->most_p2p_bytes = 1 << 30;
    if constexpr (kVersion >= 10) out->most_p2p_bytes = given.most_p2p_bytes;
    return result;
  };
  net.accept = old.accept;
  net.reg_mr = old.reg_mr;
  net.dereg_mr = old.dereg_mr;
  net.test = old.test;
  net.close_send = old.close_send;
  net.close_recv = old.close_recv;
  net.close_listen = old.close_listen;
  if constexpr (kVersion >= 11) {
    net.init = old.init;
    net.listen = old.listen;
    net.connect = old.connect;
    net.finalize = old.finalize;
  } else {
    net.init = [](void**, uint64_t, void*, Logger logger, void*) {
      if constexpr (kVersion == 10) return old.init(logger, nullptr);
      if constexpr (kVersion == 8) return old.init(logger);
    };
    net.listen = [](void*, auto... rest) { return old.listen(rest...); };
    net.connect = [](void*, int device, auto... rest) {
      if constexpr (kVersion == 10) return old.connect(device, nullptr, rest...);
      if constexpr (kVersion == 8) return old.connect(device, rest...);
    };
    net.finalize = [](void*) { return Result::Success; };
  }
  if constexpr (kVersion >= 10) {
    net.isend = old.isend;
    net.irecv = old.irecv;
  } else {
    net.isend = [](void* end, void* data, size_t bytes, int tag, void* region, void*, void** out) {
      return old.isend(end, data, bytes, tag, region, out);
    };
    net.irecv = [](void* end, int count, void** data, size_t* bytes, int* tags, void** regions,
                   void**, void** out) {
      int narrow = *bytes;
      return old.irecv(end, count, data, &narrow, tags, regions, out);
    };
  }
  return net;
}

// One end of a connection, with a ring of buffers for the messages in flight.
class End {
 public:
  End(const Net<12>& net, void* connection, bool sends)
      : net_(net), connection_(connection), sends_(sends) {}

  // `count` more messages, whose sizes go round `sizes`, and `window` of them at a time.
  void post(size_t count, size_t window, size_t room, std::vector<size_t> sizes) {
    require(is_done(), "the earlier messages are done");
    release_buffers();
    first_ = done_;
    last_ = first_ + count;
    window_ = window;
    room_ = room;
    sizes_ = std::move(sizes);
    buffers_.resize(window * room + 1);
    check(net_.reg_mr(connection_, buffers_.data(), buffers_.size(), kHostMemory, &region_));
    while (noise_.size() < room + kShifts) {
      const uint64_t mixed = (noise_.size() + 1) * 0x9e3779b97f4a7c15;
      noise_.push_back((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 56);
    }
  }
  bool is_done() const { return done_ == last_; }
  size_t done() const { return done_; }
  size_t in_flight() const { return requests_.size(); }

  // Posts a message unless it is number `held`, and tests the oldest. Returns whether either moved.
  bool progress(size_t held = SIZE_MAX) {
    const size_t next = done_ + in_flight();
    const bool began = next < std::min(last_, held) && in_flight() < window_ && begin(next);
    return (in_flight() > 0 && finish()) || began;
  }

  // NCCL frees a connection's buffers before it closes it, even with requests in flight.
  void close() {
    release_buffers();
    if (in_flight() > 0) usleep(20'000);
    check((sends_ ? net_.close_send : net_.close_recv)(connection_));
  }

 private:
  static constexpr size_t kShifts = 4093;

  size_t size_of(size_t message) const { return sizes_[(message - first_) % sizes_.size()]; }
  const char* contents_of(size_t message) const { return &noise_[message * 61 % kShifts]; }
  char* buffer_of(size_t message) { return &buffers_[message % window_ * room_]; }

  bool begin(size_t message) {
    void* data = buffer_of(message);
    void* request = reinterpret_cast<void*>(1);  // NCCL's mark for an optional completion
    if (sends_) {
      std::memcpy(data, contents_of(message), size_of(message));
      check(net_.isend(connection_, data, size_of(message), 0, region_, nullptr, &request));
    } else {
      int tag = 0;
      void* profile = nullptr;
      check(net_.irecv(connection_, 1, &data, &room_, &tag, &region_, &profile, &request));
    }
    if (request) requests_.push_back(request);
    return request;
  }

  bool finish() {
    int done = -1, bytes = -1;
    check(net_.test(requests_.front(), &done, &bytes));
    if (!done) return false;
    require(static_cast<size_t>(bytes) == size_of(done_), "a message has its size");
    require(sends_ || !std::memcmp(buffer_of(done_), contents_of(done_), bytes),
            "a message has its contents");
    requests_.pop_front();
    ++done_;
    return true;
  }

  void release_buffers() {
    if (!buffers_.empty()) check(net_.dereg_mr(connection_, region_));
    buffers_ = std::vector<char>();
  }

  const Net<12>& net_;
  void* const connection_;
  const bool sends_;
  static inline std::vector<char> noise_;  // Each message is a different part of it.
  std::vector<char> buffers_;
  void* region_ = nullptr;
  std::vector<size_t> sizes_;
  size_t window_ = 0, room_ = 0, first_ = 0, last_ = 0, done_ = 0;
  std::deque<void*> requests_;
};

class Proxy {
 public:
  Proxy(const char* path, const std::string& version) : path_(path), version_(version) {}

  void obey(const Words& words) {
    const std::string& command = words[0];
    const auto number = [&](size_t index) { return std::stoul(words.at(index)); };
    if (command == "init") return init();
    if (command == "finalize") return check(net_.finalize(contexts_.at(number(1))));
    if (command == "unload") return unload();
    if (command == "properties") return properties();
    if (command == "listen") return listen();
    if (command == "connect") return connect(words.at(1));
    if (command == "accept") return accept(number(1));
    if (command == "progress") return progress(std::stod(words.at(1)));
    if (command == "ping") return ping(ends_.at(number(1)), ends_.at(number(2)), number(3));
    if (command == "close") return ends_.extract(number(1)).mapped().close();
    require(command == "post", "the command is known");
    std::vector<size_t> sizes;
    for (size_t index = 5; index < words.size(); ++index) sizes.push_back(number(index));
    ends_.at(number(1)).post(number(2), number(3), number(4), sizes);
  }

  std::string answer;

 private:
  void say(const std::string& word) { answer += " " + word; }
  void say(size_t number) { say(std::to_string(number)); }
  void say_seconds_since(double start) { say(std::to_string(now() - start)); }

  // For a new communicator, to which the next connections belong.
  void init() {
    if (!library_) {
      library_ = dlopen(path_, RTLD_NOW | RTLD_LOCAL);
      require(library_, "the library loads");
      const void* symbol = dlsym(library_, ("ncclNetPlugin_v" + version_).c_str());
      require(symbol, "the library has this version");
      const std::map<std::string, Net<12> (*)(const void*)> upgrades = {
          {"8", upgrade<8>}, {"10", upgrade<10>}, {"11", upgrade<11>}, {"12", upgrade<12>}};
      net_ = upgrades.at(version_)(symbol);
    }
    int traffic_class = -1;
    check(net_.init(&contexts_.emplace_back(), 1, &traffic_class, log, nullptr));
    say(contexts_.size() - 1);
  }

  void unload() {
    dlclose(std::exchange(library_, nullptr));
    require(!dlopen(path_, RTLD_NOW | RTLD_NOLOAD), "the library has gone");
  }

  void properties() {
    int devices = 0;
    Properties<12> given{};
    check(net_.devices(&devices));
    check(net_.get_properties(0, &given));
    say(net_.name);
    say(given.name);
    for (const int value : {devices, given.memory_types, given.megabits_per_second,
                            given.most_grouped_receives, given.offload_type}) {
      say(value);
    }
    say(given.most_p2p_bytes);
  }

  void listen() {
    std::vector<unsigned char> handle(kHandleBytes);
    check(net_.listen(contexts_.back(), 0, handle.data(), &listeners_.emplace_back()));
    say(listeners_.size() - 1);
    answer += " ";
    for (const int byte : handle)
      answer += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }

  // These two make one call, and give the new end's number if there is one.
  void connect(const std::string& hex) {
    // A plugin may keep notes in the handle from one call to the next.
    std::vector<unsigned char>& handle = handles_[hex];
    while (handle.size() < kHandleBytes) {
      handle.push_back(std::stoi(hex.substr(2 * handle.size(), 2), nullptr, 16));
    }
    void *sender = nullptr, *offload = nullptr;
    check(net_.connect(contexts_.back(), 0, handle.data(), &sender, &offload));
    if (sender) add_end(sender, true);
  }

  void accept(size_t listener) {
    void *receiver = nullptr, *offload = nullptr;
    check(net_.accept(listeners_.at(listener), &receiver, &offload));
    if (!receiver) return;
    check(net_.close_listen(listeners_[listener]));
    add_end(receiver, false);
  }

  void add_end(void* connection, bool sends) {
    ends_.try_emplace(++last_end_, net_, connection, sends);
    say(last_end_);
  }

  // Until all ends are done, or for `seconds`. Gives the time, and the requests still in flight.
  void progress(double seconds) {
    const double start = now();
    for (bool done = false; !done && now() - start < seconds;) {
      bool moved = false;
      done = true;
      for (auto& [number, end] : ends_) {
        moved |= end.progress();
        done &= end.is_done();
      }
      if (!moved) sched_yield();
    }
    say_seconds_since(start);
    size_t in_flight = 0;
    for (const auto& [number, end] : ends_) in_flight += end.in_flight();
    say(in_flight);
  }

  // Sends each message once the one before it has been answered. One side must be `ahead` by one.
  void ping(End& sender, End& receiver, size_t ahead) {
    const double start = now();
    while (!sender.is_done() || !receiver.is_done()) {
      const bool received = receiver.progress();
      if (!sender.progress(receiver.done() + ahead) && !received) sched_yield();
    }
    say_seconds_since(start);
  }

  const char* const path_;
  const std::string version_;
  void* library_ = nullptr;
  Net<12> net_;
  std::vector<void*> contexts_, listeners_;
  std::map<std::string, std::vector<unsigned char>> handles_;
  std::map<size_t, End> ends_;
  size_t last_end_ = 0;
};

}  // namespace
}  // namespace mixcomm::nccl

int main(int argc, char** argv) {
  using namespace mixcomm::nccl;
  require(argc == 3, "the arguments are a library and a version");
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // As in NCCL, the buffers outlast `main` if a program exits without closing its communicators.
  static Proxy& proxy = *new Proxy(argv[1], argv[2]);
  for (char line[4096]; std::fgets(line, sizeof line, stdin);) {
    Words words;
    for (char* word = std::strtok(line, " \n"); word; word = std::strtok(nullptr, " \n")) {
      words.push_back(word);
    }
    try {
      proxy.answer.clear();
      proxy.obey(words);
      std::printf("ok%s\n", proxy.answer.c_str());
    } catch (const Result result) {
      std::printf("error %d\n", static_cast<int>(result));
    }
  }
}
