// Tries every order of events on the real `Consensus`, with deaths at every point.
// Usage: consensus [NAME=VALUE]..., with the names of `Options`. Build it with
//   c++ -std=c++20 -O2 -Icsrc tests/core/consensus.cpp csrc/control/consensus.cpp
//
// Channels keep their order and take any time, which covers stops and partitions. A rank starts
// when it likes, and acts once it has an outcome, has not withdrawn and has sent its whole outbox.
//
// Ranks affect each other only by what they send. So a `World` holds just their histories, and the
// search keeps beside it, for each rank, every `View` that the rank may have of it. That spares it
// the product of all views. It may pair views that no one run has, but it misses no run.
#include "control/consensus.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <ranges>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

namespace mixcomm {
namespace {

using Stage = Consensus::Status::Stage;

constexpr int kMostRanks = 7, kAny = -1;
enum Crossing { kNothing, kUntilCut, kEverything };

// A set of ranks is a bit mask. A budget is for all ranks together, and -1 is no limit.
struct Options {
  int ranks = 3, learners = 0;                                // the set that does not vote
  int deaths = 0, suspicions = 0, withdrawals = 0, noes = 0;  // budgets
  int mortal = kAny;                                          // the set that may die
  int cut = 0;               // this set and the rest come to suspect each other, at no cost
  int crossing = kUntilCut;  // what may cross the cut
  int hasty = 0;             // whether they suspect each other before they start
  int lossy = 0;             // whether news of a death may overtake statuses, which is unsafe
  int walks = 0, seed = 0;   // so many random runs, in place of the search
} options;

auto ranks() { return std::views::iota(0, options.ranks); }
bool has(int set, int rank) { return set >> rank & 1; }
bool is_voter(int rank) { return !has(options.learners, rank); }
bool are_apart(int a, int b) { return has(options.cut, a) != has(options.cut, b); }

int count(auto predicate) { return std::ranges::count_if(ranks(), predicate); }

// Never 0. The members of an outcome and the live ranks of a status come out as the lowest bits.
int pack(const RankSet& set) {
  int bits = 1 << kMostRanks;
  for (int rank : ranks()) bits |= set[rank] << rank;
  return bits;
}
int pack(const Consensus::Outcome& outcome) {
  return pack(outcome.members) | outcome.unanimous << 8;
}
int pack(const Consensus::Status& status) {
  const int lock = status.lock ? pack(*status.lock) : 0;
  return pack(status.live) | lock << 8 | status.vote << 17 | static_cast<int>(status.stage) << 18;
}
int lock_of(int status) { return status >> 8 & 0x1ff; }
std::unordered_map<int, Consensus::Status> unpacked;

template <class T>
const T* intern(const T& value) {
  static std::set<T> known;
  return &*known.insert(value).first;
}

// All that a rank has shown to the others.
struct History {
  std::vector<int> sent;
  int vote = -1, acted_on = 0;
  bool has_withdrawn = false, is_dead = false;
  bool is_torn = false;  // it died while it sent the last status, so any peer may miss that
  bool is_running() const { return !acted_on && !has_withdrawn && !is_dead; }
  auto operator<=>(const History&) const = default;
};

struct World {
  int age = 0;  // grows with every change, so a world sorts after all that lead to it
  int deaths = 0, suspicions = 0, withdrawals = 0, noes = 0;
  std::array<const History*, kMostRanks> histories{};
  const History& operator[](int rank) const { return *histories[rank]; }
  void set(int rank, const History& history) {
    const auto age_of = [](const History& h) { return h.sent.size() + h.is_dead + !!h.acted_on; };
    age += age_of(history) - (histories[rank] ? age_of(*histories[rank]) : 0);
    histories[rank] = intern(history);
  }
  auto operator<=>(const World&) const = default;
};

// How many statuses a rank has read from each peer, in four bits each.
struct Progress {
  static constexpr int kClosed = 15;
  uint32_t bits = 0;
  auto operator<=>(const Progress&) const = default;
  int operator[](int peer) const { return bits >> 4 * peer & kClosed; }
};

using Budget = int World::*;

struct Event {
  enum Kind { Start, Receive, NoteDeath, Suspect, Withdraw, kKinds } kind;
  int peer = 0, value = 0;
  Budget budget = nullptr;  // what it counts against
};

struct Effect {
  std::vector<int> sent;
  int vote, acts_on;
  bool has_withdrawn;
  auto operator<=>(const Effect&) const = default;
};

Effect apply(Consensus& consensus, const Event& event) {
  if (event.kind == Event::Start) {
    RankSet voters;
    for (int rank : ranks()) voters.push_back(is_voter(rank));
    consensus.start(voters, event.value);
  }
  if (event.kind == Event::Receive) consensus.receive(event.peer, unpacked.at(event.value));
  if (event.kind == Event::NoteDeath) consensus.note_death(event.peer);
  if (event.kind == Event::Suspect) consensus.suspect(event.peer);
  if (event.kind == Event::Withdraw) consensus.withdraw();
  const bool acts = consensus.outcome() && !consensus.has_withdrawn();
  const int vote = event.kind == Event::Start ? event.value : -1;
  Effect effect{{}, vote, acts ? pack(*consensus.outcome()) : 0, consensus.has_withdrawn()};
  for (const Consensus::Status& status : consensus.take_outbox()) {
    effect.sent.push_back(unpacked.try_emplace(pack(status), status).first->first);
  }
  return effect;
}

Progress after(Progress read, const Event& event) {
  if (event.kind == Event::Receive) read.bits += 1 << 4 * event.peer;
  if (event.kind == Event::NoteDeath) read.bits |= Progress::kClosed << 4 * event.peer;
  return read;
}

// A status that has given up on a living rank beyond the cut was sent after the cut.
bool arrives(const World& world, int from, int to, int status) {
  if (!are_apart(from, to) || options.crossing == kEverything) return true;
  const auto is_lost = [&](int r) {
    return are_apart(from, r) && !world[r].is_dead && !has(status, r);
  };
  return options.crossing == kUntilCut && !count(is_lost);
}

// Lists what may happen to a rank next, and returns whether none of it has to.
bool list_events(const World& world, int rank, const Consensus& consensus, Progress read,
                 std::vector<Event>& events) {
  const auto offer = [&](Event event, Budget budget, int limit) {
    if (limit != kAny) event.budget = budget;
    if (limit == kAny || world.*budget < limit) events.push_back(event);
  };
  events.clear();
  bool awaits_news = false, awaits_cut = false;
  for (int peer : ranks()) {
    if (peer == rank) continue;
    const History& other = world[peer];
    const bool is_apart = are_apart(rank, peer), is_open = read[peer] != Progress::kClosed;
    const int unread = is_open ? std::ssize(other.sent) - read[peer] : 0;
    if (unread && arrives(world, peer, rank, other.sent[read[peer]])) {
      events.push_back({Event::Receive, peer, other.sent[read[peer]]});
    }
    if (other.is_dead && is_open && (unread <= other.is_torn || options.lossy) &&
        !(is_apart && options.crossing == kNothing)) {
      events.push_back({Event::NoteDeath, peer});
    }
    awaits_news |= !is_apart && (unread || (other.is_dead && is_open));
    if (!consensus.status().live[peer]) continue;
    awaits_cut |= is_apart;
    offer({Event::Suspect, peer}, &World::suspicions,
          is_apart || other.is_dead ? kAny : options.suspicions);
  }
  offer({Event::Withdraw}, &World::withdrawals, options.withdrawals);
  if (!consensus.has_started() && !(options.hasty && awaits_cut)) {
    events.push_back({Event::Start, 0, true});
    if (is_voter(rank)) offer({Event::Start, 0, false}, &World::noes, options.noes);
  }
  return consensus.has_started() && !awaits_news && !awaits_cut;
}

World after(World world, int rank, const Effect& effect, Budget budget) {
  History history = world[rank];
  history.sent.insert(history.sent.end(), effect.sent.begin(), effect.sent.end());
  if (effect.vote >= 0 && is_voter(rank)) history.vote = effect.vote;
  history.acted_on = effect.acts_on;
  history.has_withdrawn = effect.has_withdrawn;
  if (budget) ++(world.*budget), ++world.age;
  world.set(rank, history);
  return world;
}

// The ways to die in the step from `before`. To die between steps looks the same to the others,
// since they may hear of it as late as they like.
std::vector<World> deaths_in(const World& before, World world, int rank) {
  std::vector<World> worlds;
  if (world.deaths == options.deaths || !has(options.mortal, rank)) return worlds;
  ++world.deaths;
  History history = world[rank];
  const auto add = [&] { worlds.emplace_back(world).set(rank, history); };
  history.is_dead = true;
  if (history.acted_on || history.sent.empty()) add();
  history.acted_on = 0, history.has_withdrawn = false, history.is_torn = true;
  for (; history.sent.size() > before[rank].sent.size(); history.sent.pop_back()) add();
  return worlds;
}

// Any of the ranks may be dead from the start.
std::vector<World> first_worlds() {
  std::vector<World> worlds(1);
  for (int rank : ranks()) worlds[0].set(rank, {});
  for (int rank : ranks()) {
    for (const World& world : std::vector(worlds)) {
      for (const World& next : deaths_in(world, world, rank)) worlds.push_back(next);
    }
  }
  return worlds;
}

void require(bool condition, const char* what, const World& world) {
  if (condition) return;
  const auto names = [](int set) {
    std::string text = "{";
    for (int rank : ranks()) text += has(set, rank) ? std::to_string(rank) : "";
    return text + "}";
  };
  const auto outcome = [&](int bits) { return names(bits) + (has(bits, 8) ? "yes" : "no"); };
  std::printf("failed: %s\n", what);
  for (int rank : ranks()) {
    std::string line;
    for (int status : world[rank].sent) {
      line += " stage " + std::to_string(static_cast<int>(unpacked.at(status).stage));
      line += " live " + names(status) +
              (lock_of(status) ? " lock " + outcome(lock_of(status)) : "") + ";";
    }
    if (world[rank].acted_on) line += " acts on " + outcome(world[rank].acted_on) + ";";
    if (world[rank].is_dead) line += world[rank].is_torn ? " dies while sending" : " dies";
    std::printf("rank %d:%s\n", rank, line.c_str());
  }
  std::exit(1);
}

int voters_beyond_cut(int rank) {
  return count([&](int r) { return is_voter(r) && are_apart(rank, r); });
}

void check_safety(const World& world) {
  int agreed = 0;
  for (int rank : ranks()) {
    const int outcome = world[rank].acted_on;
    if (!outcome) continue;
    require(!agreed || outcome == agreed, "ranks act on different outcomes", world);
    agreed = outcome;
    require(has(outcome, rank) == is_voter(rank), "the wrong ranks are members", world);
    const auto members_with = [&](int vote) {
      return count([&](int r) { return has(outcome, r) && world[r].vote == vote; });
    };
    require(!members_with(-1), "a member has not voted", world);
    require(has(outcome, 8) == !members_with(false), "the votes are miscounted", world);
    const bool is_majority = 2 * voters_beyond_cut(rank) < count(is_voter);
    require(is_majority || options.crossing != kNothing, "a minority acts", world);
  }
}

// For a world in which nothing more has to happen. The living on one side of the cut must act if
// they outnumber the other side together with their own dead that had a lock. False suspicions and
// withdrawals void the promise.
void check_liveness(const World& world) {
  if (options.suspicions || options.withdrawals || options.crossing == kEverything) return;
  for (int rank : ranks()) {
    if (world[rank].is_dead || world[rank].acted_on) continue;
    int living = 0, dead_with_lock = 0;
    for (int r : ranks()) {
      if (!is_voter(r) || are_apart(rank, r)) continue;
      living += !world[r].is_dead;
      dead_with_lock += world[r].is_dead && std::ranges::any_of(world[r].sent, lock_of);
    }
    const int rivals = voters_beyond_cut(rank);
    require(living <= (rivals ? rivals + dead_with_lock : 0), "a survivor never acts", world);
  }
}

// A state of `Consensus`. There is one node for each, so that each step is computed once.
struct Node {
  struct Step {
    int event;
    Node* next;
    const Effect* effect;
  };

  static Node* of(int rank, Consensus state) {
    static std::unordered_map<std::u32string, Node> nodes;
    std::u32string key(1, pack(state.status()) | state.has_started() << 24 | rank << 25);
    key += state.outcome() ? pack(*state.outcome()) : 0;
    for (const auto& [status, is_dead] : state.peers())
      key += (status ? pack(*status) : 0) | is_dead << 24;
    return &nodes.try_emplace(key, Node{std::move(state)}).first->second;
  }

  Step step(int rank, const Event& event) {
    const int code = event.kind << 28 | event.peer << 24 | event.value;
    if (const auto known = std::ranges::find(steps, code, &Step::event); known != steps.end())
      return *known;
    Consensus next = consensus;
    const Effect* effect = intern(apply(next, event));
    return steps.emplace_back(Step{code, of(rank, std::move(next)), effect});
  }

  Consensus consensus;
  std::vector<Step> steps = {};
  std::vector<Progress> seen_with = {};  // within one `expand`
};

class Search {
 public:
  void run() {
    Views first;
    for (int rank : ranks()) first[rank] = {{Node::of(rank, {rank, options.ranks}), {}}};
    for (const World& world : first_worlds()) pending_[world] = first;
    size_t worlds = 0;
    for (; !pending_.empty(); ++worlds) {
      const auto entry = pending_.extract(pending_.begin());
      const World& world = entry.key();
      check_safety(world);
      if (!count(
              [&](int r) { return world[r].is_running() && !expand(world, entry.mapped(), r); })) {
        check_liveness(world);
      }
    }
    std::printf("ok: %zu worlds, %zu views\n", worlds, views_);
  }

 private:
  using View = std::pair<Node*, Progress>;
  using Views = std::array<std::vector<View>, kMostRanks>;  // sorted, as of each rank's last change

  // Takes all steps that nobody else can see, and queues the worlds that the other steps lead to.
  // Returns whether the rank may come to rest in this world.
  bool expand(const World& world, const Views& views, int rank) {
    struct Change {
      const Effect* effect;
      Budget budget;
      std::vector<View> views;
    };
    std::vector<Change> changes;
    std::vector<View> seen;
    const auto visit = [&](View view) {
      if (std::ranges::count(view.first->seen_with, view.second)) return;
      view.first->seen_with.push_back(view.second);
      seen.push_back(view);
    };
    std::ranges::for_each(views[rank], visit);
    bool may_rest = false;
    std::vector<Event> events;
    for (size_t i = 0; i < seen.size(); ++i, ++views_) {
      const auto [node, read] = seen[i];
      may_rest |= list_events(world, rank, node->consensus, read, events);
      for (const Event& event : events) {
        const Node::Step step = node->step(rank, event);
        const View view{step.next, after(read, event)};
        if (step.effect->sent.empty() && !step.effect->acts_on && !event.budget) {
          visit(view);
          continue;
        }
        auto change = std::ranges::find_if(changes, [&](const Change& known) {
          return known.effect == step.effect && known.budget == event.budget;
        });
        if (change == changes.end())
          change = changes.insert(change, {step.effect, event.budget, {}});
        change->views.push_back(view);
      }
    }
    for (const View& view : seen) view.first->seen_with.clear();
    for (auto& [effect, budget, own] : changes) {
      const World next = after(world, rank, *effect, budget);
      std::ranges::sort(own);
      own.erase(std::unique(own.begin(), own.end()), own.end());
      std::vector<World> worlds = deaths_in(world, next, rank);
      worlds.push_back(next);
      for (const World& each : worlds) {
        Views& known = pending_[each];
        for (int r : ranks()) {
          if (each[r].is_running()) merge(known[r], r == rank ? own : views[r]);
        }
      }
    }
    return may_rest;
  }

  static void merge(std::vector<View>& known, const std::vector<View>& more) {
    if (std::ranges::includes(known, more)) return;
    std::vector<View> both;
    std::ranges::set_union(known, more, std::back_inserter(both));
    known = std::move(both);
  }

  std::map<World, Views> pending_;
  size_t views_ = 0;
};

// One random run. Even odds would hardly ever reach the late stages with ranks that know different
// things. So each rank dies at a stage of its own, and each kind of event on each link has a pace,
// which changes now and then.
void walk(std::mt19937_64& draw) {
  const auto pace = [&] { return uint64_t{1} << draw() % 3 * 8; };
  uint64_t paces[kMostRanks][kMostRanks][Event::kKinds];
  const auto change_paces = [&] {
    const uint64_t across[Event::kKinds] = {1, pace(), pace(), pace()};
    const uint64_t within[Event::kKinds] = {pace(), 1 << 16, pace(), pace() / 256 + 1, 1};
    for (int rank : ranks()) {
      const uint64_t own = draw() % 2 ? pace() : 1;
      for (int peer : ranks()) {
        for (int kind = 0; kind < Event::kKinds; ++kind) {
          const bool is_apart =
              kind != Event::Start && kind != Event::Withdraw && are_apart(rank, peer);
          paces[rank][peer][kind] =
              (is_apart ? across : within)[kind] * own * (draw() % 4 ? 256 : pace());
        }
      }
    }
  };
  std::vector<Consensus> states;
  std::vector<Stage> fatal_stages;
  std::array<Progress, kMostRanks> read{};
  for (int rank : ranks()) {
    states.emplace_back(rank, options.ranks);
    fatal_stages.push_back(static_cast<Stage>(draw() % (static_cast<int>(Stage::Decided) + 1)));
  }
  static const std::vector<World> first = first_worlds();
  World world = first[draw() % 8 ? 0 : draw() % first.size()];
  change_paces();
  for (std::vector<Event> events;;) {
    check_safety(world);
    bool may_rest = true;
    uint64_t total = 0;
    int rank = -1;
    Event event{};
    for (int r : ranks()) {
      if (!world[r].is_running()) continue;
      may_rest &= list_events(world, r, states[r], read[r], events);
      for (const Event& each : events) {
        const uint64_t weight = paces[r][each.peer][each.kind];
        if (draw() % (total += weight) < weight) rank = r, event = each;
      }
    }
    if (may_rest) check_liveness(world);
    if (rank < 0) return;
    read[rank] = after(read[rank], event);
    const Effect effect = apply(states[rank], event);
    const World before = std::exchange(world, after(world, rank, effect, event.budget));
    if (effect.sent.empty()) continue;
    if (draw() % 4 == 0) change_paces();
    if (states[rank].status().stage < fatal_stages[rank] || draw() % 4 == 0) continue;
    const std::vector<World> ends = deaths_in(before, world, rank);
    if (!ends.empty()) world = ends[draw() % ends.size()];
  }
}

void parse(const std::string& argument) {
#define OPTION(name)     \
  {                      \
    #name, &options.name \
  }
  static const std::map<std::string, int*> fields = {
      OPTION(ranks), OPTION(learners), OPTION(deaths), OPTION(suspicions), OPTION(withdrawals),
      OPTION(noes),  OPTION(mortal),   OPTION(cut),    OPTION(crossing),   OPTION(hasty),
      OPTION(lossy), OPTION(walks),    OPTION(seed)};
  const size_t equals = argument.find('=');
  const auto field = fields.find(argument.substr(0, equals));
  if (field != fields.end()) *field->second = std::atoi(argument.c_str() + equals + 1);
  if (field != fields.end() && equals != argument.npos && options.ranks <= kMostRanks) return;
  std::fprintf(stderr, "cannot use '%s'\n", argument.c_str());
  std::exit(2);
}

}  // namespace
}  // namespace mixcomm

int main(int argc, char** argv) {
  using namespace mixcomm;
  std::for_each(argv + 1, argv + argc, parse);
  if (!options.walks) return Search().run(), 0;
  std::mt19937_64 draw(options.seed);
  for (int run = 0; run < options.walks; ++run) walk(draw);
  std::printf("ok: %d walks\n", options.walks);
}
