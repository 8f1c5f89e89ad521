//! Fuzz targets for the files and options that users write. Each parses its input and then uses the
//! result.

use std::collections::HashSet;
use std::num::NonZeroU64;
use std::sync::LazyLock;

use lockstep_config::{ConfigChoice, ConfigDocument, SiteCatalog};
use lockstep_model::Dialect;
use lockstep_place::hostlist::{compress, expand};
use lockstep_place::map::{self, HostLayout, HostShape, Hosts, MapBy, MapProgram, MapRules};
use lockstep_place::replay::{self, Replay};
use lockstep_place::{
    Algorithm, Allocator, CommPattern, CommProfile, NodeRequest, Occupancy, Topology,
};
use lockstep_report::{Comparison, Report, html, text};
use lockstep_text::units;

/// Inputs larger than this are only parsed, since using them would take most of the fuzzer's time.
const SMALL: usize = 300;

pub fn host_list(text: &str) {
    if let Some(names) = expand(text).ok().filter(|names| names.len() <= SMALL) {
        assert_eq!(expand(&compress(&names)), Ok(names));
    }
}

/// Checks that every algorithm finds distinct nodes for a job that fits.
pub fn topology(text: &str) {
    let Some(topology) = Topology::parse(text).ok().filter(|it| it.nodes().len() <= SMALL) else {
        return;
    };
    assert_eq!(topology.summary().nodes, topology.nodes().len());
    assert!(topology.nodes().all(|node| topology.node(topology.name(node)) == Some(node)));
    let cluster = Occupancy::idle(&topology);
    let nodes = cluster.largest_fit() - cluster.largest_fit() / 3;
    let request = NodeRequest { nodes, profile: "1".parse().expect("it is a comment") };
    for algorithm in Algorithm::ALL.into_iter().filter(|_| nodes > 0) {
        let given = Allocator::new(&topology, algorithm).start(0, request, &cluster);
        let given = given.expect("the job fits");
        assert!(given.cost.is_finite());
        assert_eq!(HashSet::<_>::from_iter(given.nodes).len(), nodes as usize);
    }
}

/// Maps ranks onto a host file. The input's first line is `RANKS MAP-BY [BIND-TO]`, and the rest is
/// the file.
pub fn host_file(text: &str) {
    let (options, file) = text.split_once('\n').unwrap_or_default();
    let shape = HostShape { sockets: Some(2), cores: Some(4), ..HostShape::default() };
    let layout = HostLayout::default().reshaped(shape).expect("it is a shape");
    let Some(hosts) = Hosts::parse(file, None, &layout).ok().filter(|it| it.len() <= SMALL) else {
        return;
    };
    let mut words = options.split(' ');
    let ranks = words.next().and_then(|word| word.parse::<u8>().ok()).unwrap_or(1).max(1);
    let map_by = words.next().and_then(|word| word.parse().ok()).unwrap_or_default();
    let rules = MapRules { map_by, bind_to: words.next().and_then(|word| word.parse().ok()) };
    let Ok(mapping) = map::MapRequest::new(&hosts, &[MapProgram::of(ranks.into())], rules).map()
    else {
        return;
    };
    assert_eq!(mapping.ranks().len(), usize::from(ranks));
    for (host, ranks) in mapping.by_host() {
        let limit = if map_by.oversubscribe { host.max_slots } else { Some(host.slots) };
        assert!(limit.is_none_or(|limit| ranks.len() <= limit as usize));
    }
    use Dialect::{Hydra, Hydra5, OpenMpi4, OpenMpi5, Srun};
    for launcher in [OpenMpi4, OpenMpi5, Hydra, Hydra5, Srun] {
        let _ = mapping.rank_file(launcher);
    }
}

pub fn workload(text: &str) {
    static NETWORK: LazyLock<Topology> = LazyLock::new(|| {
        let text =
            "SwitchName=a Nodes=a[1-6]\nSwitchName=b Nodes=b[1-3]\nSwitchName=t Switches=a,b";
        Topology::parse(text).expect("it is a topology")
    });
    let Ok(log) = lockstep_place::workload::parse(text) else { return };
    let (pattern, divisor) = (CommPattern::Rhvd, NonZeroU64::MIN);
    let rules = replay::ReplayRules { pattern, divisor, limit: None, comm_share: 0.5 };
    let replay = Replay::new(&NETWORK, &log, rules);
    let baseline = replay.as_logged(Algorithm::Default, |_, _| {});
    let times = replay.times(&replay.as_modelled(Algorithm::Search, &baseline, || {}));
    assert!(times.wait_s.is_finite() && times.run_time_s >= 0.0 && times.utilisation.is_finite());
}

/// Parses the input as the value of each kind of flag and environment variable.
pub fn options(text: &str) {
    let _ = (units::span(text), units::memory(text), text.parse::<CommProfile>());
    let _ = units::time_limit(text).map(|time| lockstep_text::figures::clock(time.as_secs()));
    if let Ok(map_by) = text.parse::<MapBy>() {
        assert_eq!(map_by.to_string().parse(), Ok(map_by));
    }
    let (nodes, counts) = text.split_once(' ').unwrap_or((text, "1"));
    let _ = Hosts::from_slurm(nodes, Some(counts), &HostLayout::default());
    let _ = Hosts::from_list(text, &HostLayout::default());
}

/// Checks that the copy of a valid configuration that a pilot takes along is valid too.
pub fn config(bytes: &[u8]) {
    let document = ConfigDocument { name: "file".into(), bytes: bytes.into() };
    let Ok(catalog) = SiteCatalog::shipped().with(vec![document]) else { return };
    let _ = catalog.warnings();
    for site in catalog.sites() {
        let settings =
            catalog.resolve(&ConfigChoice::default().site(site)).expect("all was checked");
        let _ = (settings.shared_nodes(), settings.bootstrap_commands());
        SiteCatalog::shipped().with(settings.frozen().to_vec()).expect("it was sound");
    }
}

/// Reads a farm's journal and checkpoint. In the input, a form feed separates the two.
pub fn journal(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |&byte| byte == b'\x0c');
    let [journal, checkpoint] = [(); 2].map(|()| parts.next().unwrap_or_default());
    lockstep_farm::fuzz::journal(journal, checkpoint).expect("there is a temporary directory");
}

/// Renders a stored report, and checks that no script, control character or NaN reaches the output.
pub fn report(text: &str) {
    let Ok(report) = Report::from_json(text) else { return };
    let comparison = Comparison::new(("a", &report), ("b", &report));
    let pages = [html::of_report(&report), html::of_comparison(&comparison)];
    assert!(pages.iter().all(|page| !page.contains("<script")));
    let summaries = [text::of_report(&report), text::of_comparison(&comparison)];
    for shown in pages.iter().chain(&summaries) {
        assert!(!shown.contains(|c: char| c.is_control() && !"\n\x1b".contains(c)));
        assert!(!shown.contains("NaN") || text.contains("NaN") || text.contains('\\'));
    }
    Report::from_json(&serde_json::to_string(&report).expect("it is JSON")).expect("it was read");
}
