//! Rank mapping through its public interface.

mod examples;
mod files;
mod network;
mod properties;
mod traffic;

use lockstep_place::map::{
    HostLayout, Hosts, MapProgram, MapRequest, MapRules, RankMapping, number_list,
};

fn hosts(text: &str) -> Hosts {
    Hosts::parse(text, None, &HostLayout::default()).unwrap()
}

/// A `--map-by` value, and perhaps a `--bind-to` value after a blank.
fn rules(text: &str) -> MapRules {
    let mut words = text.split(' ');
    let map_by = words.next().unwrap().parse().unwrap();
    MapRules { map_by, bind_to: words.next().map(|word| word.parse().unwrap()) }
}

/// Maps programs of these sizes.
fn map<'a>(hosts: &'a Hosts, how: &str, sizes: &[u32]) -> Result<RankMapping<'a>, String> {
    let programs: Vec<_> = sizes.iter().map(|&size| MapProgram::of(size)).collect();
    MapRequest::new(hosts, &programs, rules(how)).map().map_err(|error| error.to_string())
}

/// Each host with its ranks, as in `a 0-1; b 2`.
fn by_host(mapping: &RankMapping) -> String {
    let hosts =
        mapping.by_host().map(|(host, ranks)| format!("{} {}", host.name, number_list(ranks)));
    hosts.collect::<Vec<_>>().join("; ")
}

/// Each rank's cores.
fn cores(mapping: &RankMapping) -> String {
    let ranks = mapping.ranks().iter().map(|rank| match mapping.cores(rank) {
        Some(cores) => number_list(cores.iter().map(|core| core.index)),
        None => "any".into(),
    });
    ranks.collect::<Vec<_>>().join(" ")
}
