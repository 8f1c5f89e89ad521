//! Properties that hold for every mapping.

use std::collections::HashSet;

use lockstep_place::Topology;
use lockstep_place::map::{
    HostLayout, Hosts, Level, MapProgram, MapRequest, RankMapping, TrafficMatrix,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{hosts, rules};

const TREE: &str = "\
SwitchName=a Nodes=n[0,3]
SwitchName=b Nodes=n[1,4]
SwitchName=c Nodes=n2
SwitchName=ab Switches=a,b";

fn hostfile() -> impl Strategy<Value = String> {
    let host = (0..7_u32, proptest::option::of(0..3_u32), 1..4_u32, 1..5_u32);
    vec(host, 1..7).prop_map(|hosts| {
        let lines =
            hosts.into_iter().enumerate().map(|(number, (slots, spare, sockets, cores))| {
                let limit = spare.map_or(0, |spare| slots + spare);
                format!(
                    "n{number} slots={slots} max_slots={limit} sockets={sockets} cores={cores}\n"
                )
            });
        lines.collect()
    })
}

fn options() -> impl Strategy<Value = String> {
    let policies =
        ["slot", "node", "node:ppr=2", "socket", "numa", "balance", "ppr:2:node", "ppr:2:socket"];
    let modifiers = ["", ":oversubscribe", ":pe=2", ":pe=2:oversubscribe"];
    let bindings = ["", " none", " core", " socket"];
    [select(policies.to_vec()), select(modifiers.to_vec()), select(bindings.to_vec())]
        .prop_map(|words| words.concat())
}

/// Every rank's host and cores, sorted.
fn places(mapping: &RankMapping) -> Vec<(usize, Vec<u32>)> {
    let places = mapping.ranks().iter().map(|rank| {
        (rank.host, mapping.cores(rank).unwrap_or_default().iter().map(|it| it.index).collect())
    });
    let mut places: Vec<_> = places.collect();
    places.sort();
    places
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn limits_hold_and_answers_repeat(
        file in hostfile(),
        how in options(),
        sizes in vec(1..9_u32, 1..3),
        has_topology: bool,
        flows in vec(any::<(u32, u32, u64)>(), 0..30),
    ) {
        let (hosts, rules, topology) = (hosts(&file), rules(&how), Topology::parse(TREE).unwrap());
        let programs: Vec<_> = sizes.iter().map(|&size| MapProgram::of(size)).collect();
        let topology = has_topology.then_some(&topology);
        let request = MapRequest { topology, ..MapRequest::new(&hosts, &programs, rules) };
        let total: u32 = sizes.iter().sum();
        let mapping = match request.map() {
            Ok(mapping) => mapping,
            Err(error) => {
                let fits = total <= hosts.iter().map(|host| host.slots).sum();
                let has_no_excuse = !has_topology && !how.contains("ppr") && rules.binding().is_none();
                prop_assert!(!(fits && has_no_excuse), "{error}");
                return Ok(());
            }
        };

        prop_assert_eq!(mapping.ranks().len(), total as usize);
        for (host, ranks) in mapping.by_host() {
            prop_assert!(ranks.len() <= host.max_slots.unwrap_or(u32::MAX) as usize);
            prop_assert!(ranks.len() <= host.slots as usize || rules.map_by.oversubscribe);
        }
        if rules.binding() == Some(Level::Core) && !rules.map_by.oversubscribe {
            let mut taken = HashSet::new();
            for (host, cores) in places(&mapping) {
                prop_assert!(cores.into_iter().all(|core| taken.insert((host, core))));
            }
        }

        let flows = flows.into_iter().map(|(from, to, bytes)| (from % total, to % total, bytes));
        let traffic = TrafficMatrix::new(total, flows).unwrap();
        let request = MapRequest { traffic: Some(&traffic), ..request };
        let (first, second) = (request.map().unwrap(), request.map().unwrap());
        prop_assert_eq!(first.ranks(), second.ranks());
        prop_assert_eq!(places(&first), places(&mapping));
        let crossing = |mapping: &RankMapping| -> u128 {
            let host = |rank: u32| mapping.ranks()[rank as usize].host;
            let flows = traffic.flows().iter().filter(|flow| host(flow.0) != host(flow.1));
            flows.map(|flow| u128::from(flow.2)).sum()
        };
        let saving = first.saving().unwrap();
        prop_assert!(saving.after <= saving.before);
        prop_assert_eq!(saving.before.between_hosts, crossing(&mapping));
        prop_assert_eq!(saving.after.between_hosts, crossing(&first));
    }

    #[test]
    fn no_text_makes_a_reader_panic(
        words in vec(select(vec![
            "a", "é", " ", "\n", "=", ":", "@", "^", "#", "/", "*", "[", "]", "-", ",", "1", "0",
            " slots=", " cores=", " numa=", " cpu_set=", "(x", ")", "99999999999",
        ]), 0..12),
    ) {
        let (text, layout) = (words.concat(), HostLayout::default());
        let parsed = Hosts::parse(&text, None, &layout).ok();
        let lists = [Hosts::from_list(&text, &layout), Hosts::from_slurm("a", Some(&text), &layout)];
        for hosts in lists.into_iter().flatten().chain(parsed) {
            prop_assert!(hosts.iter().all(|host| !host.name.contains([' ', '\n', '=', '#'])));
        }
    }
}
