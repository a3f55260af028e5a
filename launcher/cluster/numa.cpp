#include "launcher/cluster/numa.h"

#include <hwloc.h>

#include <algorithm>
#include <map>
#include <memory>

#include "common/error.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

using Objects = std::vector<hwloc_obj_t>;

// The part of the machine that this process may run on.
class Topology {
 public:
  Topology() {
    hwloc_topology_t made = nullptr;
    hwloc_topology_init(&made);
    topology_.reset(made);
    // These hwloc components would load GPU libraries.
    for (const char* component : {"cuda", "nvml", "opencl", "gl", "rsmi", "levelzero"}) {
      hwloc_topology_set_components(made, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
    }
    hwloc_topology_set_io_types_filter(made, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if (hwloc_topology_load(made) != 0) {
      throw Error(kExitLauncherFailed,
                  "hwloc cannot read this machine's layout: {}. Leave --numa-binding out.",
                  errno_text());
    }
    hwloc_get_cpubind(made, usable_.get(), HWLOC_CPUBIND_PROCESS);
  }

  hwloc_obj_t machine() const { return hwloc_get_root_obj(topology_.get()); }

  // The objects of `type` that share a usable CPU with `area`.
  Objects within(hwloc_obj_t area, hwloc_obj_type_t type) const {
    Objects found;
    for (hwloc_obj_t object = hwloc_get_next_obj_by_type(topology_.get(), type, nullptr);
         object != nullptr; object = object->next_cousin) {
      if (hwloc_bitmap_intersects(object->cpuset, area->cpuset) != 0 &&
          hwloc_bitmap_intersects(object->cpuset, usable_.get()) != 0) {
        found.push_back(object);
      }
    }
    return found;
  }

  Objects nodes_near(const std::string& bus) const {
    hwloc_obj_t gpu = hwloc_get_pcidev_by_busidstring(topology_.get(), bus.c_str());
    if (gpu == nullptr) return {};
    return within(hwloc_get_non_io_ancestor_obj(topology_.get(), gpu), HWLOC_OBJ_NUMANODE);
  }

  std::vector<int> cpus_of(const Objects& areas) const {
    std::vector<int> cpus;
    for (hwloc_obj_t area : areas) {
      for (hwloc_obj_t cpu : within(area, HWLOC_OBJ_PU)) {
        cpus.push_back(static_cast<int>(cpu->os_index));
      }
    }
    std::ranges::sort(cpus);
    return cpus;
  }

 private:
  std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> topology_{
      nullptr, hwloc_topology_destroy};
  std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)> usable_{hwloc_bitmap_alloc_full(),
                                                                        hwloc_bitmap_free};
};

// The areas for one of the `sharers` ranks on the NUMA node `node`. `index` says which rank.
Objects areas_for(const Topology& topology, NumaBinding binding, hwloc_obj_t node,
                  std::size_t index, std::size_t sharers) {
  Objects areas;
  if (binding == NumaBinding::kSocket) areas = topology.within(node, HWLOC_OBJ_PACKAGE);
  if (binding == NumaBinding::kCoreComplex) {
    const Objects caches = topology.within(node, HWLOC_OBJ_L3CACHE);
    // A single cache may span several NUMA nodes, so binding to it would not be narrower.
    if (caches.size() > 1) areas = {caches[index % caches.size()]};
  }
  if (binding == NumaBinding::kExclusive) {
    const Objects cores = topology.within(node, HWLOC_OBJ_CORE);
    if (cores.size() < sharers) {
      throw Error(kExitUsage,
                  "--numa-binding exclusive needs a core for each of the {} ranks on NUMA node {}, "
                  "which has {} to give. Use --numa-binding node.",
                  sharers, node->os_index, cores.size());
    }
    const auto start = [&](std::size_t of) {
      return cores.begin() + static_cast<std::ptrdiff_t>(of * cores.size() / sharers);
    };
    areas.assign(start(index), start(index + 1));
  }
  return areas.empty() ? Objects{node} : areas;
}

}  // namespace

NumaBinding parse_numa_binding(std::string_view text, std::string_view source) {
  std::string mode(text);
  std::ranges::replace(mode, '_', '-');
  return static_cast<NumaBinding>(
      parse_choice(mode, source, {"node", "socket", "exclusive", "core-complex"}));
}

std::vector<std::vector<int>> bind_ranks(NumaBinding binding,
                                         const std::vector<std::string>& gpu_buses) {
  const Topology topology;
  const Objects all_nodes = topology.within(topology.machine(), HWLOC_OBJ_NUMANODE);
  Objects node_of_rank;
  for (const std::string& bus : gpu_buses) {
    const Objects near = topology.nodes_near(bus);
    const Objects& choice = near.empty() ? all_nodes : near;
    node_of_rank.push_back(choice.at(node_of_rank.size() * choice.size() / gpu_buses.size()));
  }
  std::map<hwloc_obj_t, std::size_t> placed;
  std::vector<std::vector<int>> cpus;
  for (hwloc_obj_t node : node_of_rank) {
    const auto sharers = static_cast<std::size_t>(std::ranges::count(node_of_rank, node));
    cpus.push_back(topology.cpus_of(areas_for(topology, binding, node, placed[node]++, sharers)));
  }
  return cpus;
}

}  // namespace ddplaunch
