//! Reads this machine's sockets, NUMA nodes, cores and threads from sysfs.
//!
//! The files are described in the kernel's `Documentation/ABI/stable/sysfs-devices-system-cpu`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use lockstep_model::{Core, Hardware};

use crate::affinity;

/// No kernel can be built for more CPUs than this.
const MAX_CPUS: usize = 1 << 16;

/// The files below `cpuN/` that list the CPUs sharing a die, a cluster or a cache.
const GROUPS: [&str; 4] = [
    "topology/die_cpus_list",
    "topology/cluster_cpus_list",
    "cache/index3/shared_cpu_list",
    "cache/index2/shared_cpu_list",
];

type CpuGroup = BTreeSet<usize>;

/// This machine, restricted to `cpus`, or else to the CPUs on which this thread may run.
///
/// Fails if one of `cpus` is not among those.
pub fn read(cpus: Option<&[usize]>) -> io::Result<Hardware> {
    let allowed = affinity::get(0)?;
    let wanted = cpus.unwrap_or(&allowed);
    if let Some(cpu) = wanted.iter().find(|cpu| !allowed.contains(cpu)) {
        let cause = format!("CPU {cpu} is absent, offline or outside this process's affinity");
        return Err(io::Error::new(ErrorKind::InvalidInput, cause));
    }
    Ok(whole_machine()?.restricted_to(wanted))
}

/// This machine with all its online CPUs, including those outside this thread's affinity mask.
pub fn whole_machine() -> io::Result<Hardware> {
    Ok(Hardware {
        memory_bytes: nix::sys::sysinfo::sysinfo()?.ram_total(),
        cores: cores(Path::new("/sys/devices/system"))?,
    })
}

/// Parses a list of CPUs as the kernel and `taskset -c` write it, such as `0-3,8`.
///
/// The result ascends and has no repeats.
pub fn parse_cpu_list(text: &str) -> Result<Vec<usize>, String> {
    let number = |text: &str| text.trim().parse::<usize>().ok().filter(|&cpu| cpu < MAX_CPUS);
    let mut cpus = CpuGroup::new();
    for item in text.trim().split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match (number(first), number(last)) {
            (Some(first), Some(last)) if first <= last => cpus.extend(first..=last),
            _ => return Err(format!("expected CPU numbers such as 0-3,8, not {item:?}")),
        }
    }
    Ok(cpus.into_iter().collect())
}

/// A core as sysfs describes it. Its socket and NUMA node are identified by their first CPU.
struct SysfsCore {
    socket: Option<usize>,
    numa: Option<usize>,
    threads: CpuGroup,
}

/// Every online core below `system`, in logical order.
fn cores(system: &Path) -> io::Result<Vec<Core>> {
    let online = list(&system.join("cpu/online"))?;
    let numa_nodes = numa_nodes(&system.join("node"));
    let mut seen = CpuGroup::new();
    let mut found = BTreeMap::new();
    for &cpu in &online {
        if seen.contains(&cpu) {
            continue;
        }
        // Kernels and containers differ in which of these files they have.
        let group = |file: &str| {
            let cpus = list(&system.join(format!("cpu/cpu{cpu}/{file}"))).ok()?;
            cpus.contains(&cpu).then(|| &cpus & &online)
        };
        let threads = group("topology/thread_siblings_list").unwrap_or_else(|| [cpu].into());
        let socket = group("topology/core_siblings_list");
        let numa = numa_nodes.iter().find(|node| node.contains(&cpu));
        let others: Vec<_> = GROUPS.into_iter().filter_map(group).collect();
        let place = path_to(cpu, socket.iter().chain(numa).chain(&others));
        seen.extend(&threads);
        let first = |cpus: &CpuGroup| cpus.first().copied();
        let (socket, numa) = (socket.as_ref().and_then(first), numa.and_then(first));
        found.insert(place, SysfsCore { socket, numa, threads });
    }
    let (mut sockets, mut numas) = (BTreeMap::new(), BTreeMap::new());
    let number = |known: &mut BTreeMap<_, u32>, key| {
        let next = known.len() as u32;
        *known.entry(key).or_insert(next)
    };
    let cores = found.into_values().zip(0..).map(|(core, index)| Core {
        index,
        socket: number(&mut sockets, core.socket),
        numa: number(&mut numas, core.numa),
        cpus: core.threads.into_iter().collect(),
    });
    Ok(cores.collect())
}

/// A sort key that gives hwloc's logical order: the first CPU of each group that holds `cpu`, from
/// the largest group to the smallest.
fn path_to<'a>(cpu: usize, groups: impl Iterator<Item = &'a CpuGroup>) -> Vec<usize> {
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by_key(|group| Reverse(group.len()));
    groups.into_iter().filter_map(|group| group.first().copied()).chain([cpu]).collect()
}

/// The CPUs of each NUMA node that has any. A kernel built without NUMA has no such directory.
fn numa_nodes(directory: &Path) -> Vec<CpuGroup> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| list(&entry.path().join("cpulist")).ok()).collect()
}

fn list(file: &Path) -> io::Result<CpuGroup> {
    let named = |kind, cause: String| io::Error::new(kind, format!("{}: {cause}", file.display()));
    let text = fs::read_to_string(file).map_err(|error| named(error.kind(), error.to_string()))?;
    parse_cpu_list(&text)
        .map(CpuGroup::from_iter)
        .map_err(|cause| named(ErrorKind::InvalidData, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The socket, NUMA node and CPUs of each core of a machine with these sysfs files.
    fn machine(files: &[(String, String)]) -> Vec<(u32, u32, Vec<usize>)> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let cores = cores(root.path()).unwrap();
        assert!(cores.iter().map(|core| core.index as usize).eq(0..cores.len()));
        cores.into_iter().map(|core| (core.socket, core.numa, core.cpus)).collect()
    }

    /// The file `name` of every CPU in one of `lists`, holding that list.
    fn groups(name: &str, lists: &[&str]) -> Vec<(String, String)> {
        let members = lists.iter().flat_map(|&list| {
            parse_cpu_list(list).unwrap().into_iter().map(move |cpu| (cpu, list))
        });
        members.map(|(cpu, list)| (format!("cpu/cpu{cpu}/{name}"), list.into())).collect()
    }

    #[test]
    fn sockets_that_alternate_in_the_kernel_are_contiguous_in_logical_order() {
        let mut files = vec![("cpu/online".into(), "0-7".into())];
        files.extend(groups("topology/core_siblings_list", &["0,2,4,6", "1,3,5,7"]));
        files.extend(groups("topology/thread_siblings_list", &["0,4", "1,5", "2,6", "3,7"]));
        let expected =
            [(0, 0, vec![0, 4]), (0, 0, vec![2, 6]), (1, 0, vec![1, 5]), (1, 0, vec![3, 7])];
        assert_eq!(machine(&files), expected);
    }

    #[test]
    fn numa_nodes_inside_a_socket_keep_their_cores_together() {
        let mut files = vec![("cpu/online".into(), "0-3".into())];
        files.extend(groups("topology/core_siblings_list", &["0-3"]));
        for (node, cpus) in [(0, "0,2"), (1, ""), (8, "1,3")] {
            files.push((format!("node/node{node}/cpulist"), cpus.into()));
        }
        let expected = [(0, 0, vec![0]), (0, 0, vec![2]), (0, 1, vec![1]), (0, 1, vec![3])];
        assert_eq!(machine(&files), expected);
    }

    #[test]
    fn without_topology_files_each_online_cpu_is_a_core() {
        let files = [("cpu/online".into(), "0,2".into())];
        assert_eq!(machine(&files), [(0, 0, vec![0]), (0, 0, vec![2])]);
    }

    #[test]
    fn a_restricted_core_keeps_its_logical_index() {
        let whole = read(None).unwrap();
        let last = whole.cores.last().unwrap();
        assert!(whole.memory_bytes > 0);
        assert_eq!(read(Some(&last.cpus)).unwrap().cores, std::slice::from_ref(last));
        assert!(read(Some(&[MAX_CPUS])).unwrap_err().to_string().contains("CPU 65536"));
    }

    #[test]
    fn bad_lists_are_refused() {
        assert_eq!(parse_cpu_list("8, 0-2,1\n"), Ok(vec![0, 1, 2, 8]));
        for text in ["", "1,", "3-1", "-1", "a", "0-99999999999"] {
            assert!(parse_cpu_list(text).is_err(), "{text}");
        }
    }
}
