//! Real sites' topologies and job logs, from `../shared/data` beside the repository. Without that
//! folder these tests are reported as ignored.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use lockstep_place::replay::{Replay, ReplayRules};
use lockstep_place::workload::{self, WorkloadRecord};
use lockstep_place::{Algorithm, CommPattern, Occupancy, Topology};

fn main() -> ExitCode {
    let tests: [(&str, fn()); 5] = [
        ("topologies_give_their_expected_rows", topologies_give_their_expected_rows),
        ("logs_give_their_expected_rows", logs_give_their_expected_rows),
        ("the_baseline_replays_are_reproduced", the_baseline_replays_are_reproduced),
        ("search_beats_adaptive_on_leonardo", search_beats_adaptive_on_leonardo),
        ("search_is_never_much_worse", search_is_never_much_worse),
    ];
    let trials = tests.map(|(name, test)| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(!data("").is_dir())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(path)
}

/// Each file of a folder, with the rest of its row in `expected.tsv`.
fn expected(folder: &str) -> Vec<(String, String)> {
    let table = fs::read_to_string(data(folder).join("expected.tsv")).unwrap();
    let rows = table.lines().skip(1).map(|row| row.split_once('\t').unwrap());
    let rows: Vec<_> = rows.map(|(file, rest)| (file.into(), rest.replace('\t', " "))).collect();
    assert!(!rows.is_empty());
    rows
}

fn topology(file: &str) -> Topology {
    Topology::load(&data("topologies").join(file)).unwrap()
}

fn log(file: &str) -> Vec<WorkloadRecord> {
    workload::load(&data("workloads").join(file)).unwrap()
}

fn rules(pattern: CommPattern, divisor: u64, limit: Option<usize>) -> ReplayRules {
    ReplayRules { pattern, divisor: divisor.try_into().unwrap(), limit, comm_share: 0.5 }
}

fn score(replay: &Replay, algorithm: Algorithm) -> f64 {
    replay.mean_cost(&replay.as_logged(algorithm, |_, _| {})).unwrap_or(0.0)
}

fn topologies_give_their_expected_rows() {
    for (file, row) in expected("topologies") {
        match Topology::load(&data("topologies").join(&file)).map(|it| it.summary()) {
            Ok(it) => {
                let (shape, sizes) = (
                    [it.nodes, it.leaf_switches, it.levels as usize, it.switches, it.roots],
                    [it.multi_leaf_nodes, it.min_leaf, it.max_leaf],
                );
                let numbers: Vec<_> = shape.iter().chain(&sizes).map(usize::to_string).collect();
                assert_eq!(
                    format!("{:?} {}", it.kind, numbers.join(" ")).to_lowercase(),
                    row,
                    "{file}"
                );
            }
            Err(error) => {
                assert!(row.starts_with("error:cycle"), "{error}");
                let cycle: Vec<&str> =
                    error.cause.split_once("cycle: ").unwrap().1.split(" -> ").collect();
                assert!(cycle.len() > 2 && cycle.first() == cycle.last(), "{error}");
            }
        }
    }
    assert_eq!(topology("cineca-leonardo.scontrol.txt"), topology("cineca-leonardo.conf"));
}

fn logs_give_their_expected_rows() {
    for (file, row) in expected("workloads") {
        let records = log(&file);
        let sizes = || records.iter().filter(|it| it.is_usable()).map(|it| it.size);
        let (largest, sum) = (sizes().max().unwrap(), sizes().sum::<u64>());
        assert_eq!(format!("{} {} {largest} {sum}", records.len(), sizes().count()), row, "{file}");
    }
}

fn the_baseline_replays_are_reproduced() {
    let kanpur = (topology("iitk-hpc2010.conf"), log("theta-2018.jobs"), 2, None);
    let leonardo = (topology("cineca-leonardo.conf"), log("theta-2022.swf"), 1, Some(1000));
    for ((topology, log, divisor, limit), pattern, scores) in [
        (&kanpur, CommPattern::Rhvd, [500.019, 239.205, 226.049, 225.966]),
        (&kanpur, CommPattern::Rd, [48.710, 32.457, 31.877, 31.997]),
        (&kanpur, CommPattern::Binomial, [40.468, 30.851, 30.782, 30.788]),
        (&kanpur, CommPattern::Ring, [649.102, 645.598, 645.575, 645.610]),
        (&kanpur, CommPattern::Cmc2d, [42.941, 31.333, 31.111, 31.101]),
        (&leonardo, CommPattern::Rhvd, [3273.344, 2660.589, 2173.774, 1887.291]),
        (&leonardo, CommPattern::Rd, [116.618, 114.738, 94.359, 90.867]),
    ] {
        let replay = Replay::new(topology, log, rules(pattern, *divisor, *limit));
        for (algorithm, expected) in Algorithm::ALL.into_iter().zip(scores) {
            let found = score(&replay, algorithm);
            assert!((found - expected).abs() < 0.001, "{algorithm}, {pattern}: {found}");
        }
    }
}

fn search_beats_adaptive_on_leonardo() {
    let (topology, log) = (topology("cineca-leonardo.conf"), log("theta-2022.swf"));
    for (pattern, margin) in [(CommPattern::Rhvd, 0.15), (CommPattern::Rd, 0.12)] {
        let replay = Replay::new(&topology, &log, rules(pattern, 1, Some(1000)));
        let ratio = score(&replay, Algorithm::Search) / score(&replay, Algorithm::Adaptive);
        assert!(ratio <= 1.0 - margin, "{pattern}: {ratio}");
    }
}

/// Every pair of topology and log, with sizes divided so that the largest job just fits.
fn search_is_never_much_worse() {
    let logs: Vec<_> =
        expected("workloads").into_iter().map(|(file, _)| (log(&file), file)).collect();
    let is_site =
        |(file, row): &(String, String)| file.ends_with(".conf") && !row.starts_with("error");
    for (site, _) in expected("topologies").into_iter().filter(is_site) {
        let topology = topology(&site);
        let nodes = u64::from(Occupancy::idle(&topology).largest_fit());
        for (log, name) in &logs {
            let divisor = log.iter().map(|record| record.size).max().unwrap().div_ceil(nodes);
            for pattern in [CommPattern::Rhvd, CommPattern::Rd] {
                let replay = Replay::new(&topology, log, rules(pattern, divisor, Some(500)));
                let [ours, theirs] =
                    [Algorithm::Search, Algorithm::Adaptive].map(|it| score(&replay, it));
                assert!(
                    ours <= 1.01 * theirs,
                    "{site}, {name}, {pattern}: {ours} against {theirs}"
                );
            }
        }
    }
}
