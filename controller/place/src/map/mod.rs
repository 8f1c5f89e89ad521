//! Gives every rank of a job a host and, if it is bound, cores. `docs/mapping.md` has the rules.
//!
//! ```text
//! hosts ─► ordered by distance ─► ranks dealt to hosts ─► bound to cores ─► swapped by traffic
//! ```
//!
//! ```
//! use lockstep_place::map::{Hosts, Layout, Program, Request, MapRules};
//!
//! let hosts = Hosts::from_list("a:2,b:2", &Layout::default()).unwrap();
//! let rules = MapRules { map_by: "node".parse().unwrap(), ..MapRules::default() };
//! let mapping = Request::new(&hosts, &[Program::of(3)], rules).map().unwrap();
//! let names: Vec<_> = mapping.ranks().iter().map(|rank| &mapping.host(rank).name).collect();
//! assert_eq!(names, ["a", "b", "a"]);
//! ```

mod binding;
mod deal;
mod error;
mod hostfile;
mod hosts;
mod layout;
mod network;
mod rankfile;
mod traffic;

use std::ops::Range;

pub use error::MapError;
pub use hostfile::HostfileFormat;
pub use hosts::{Host, Hosts};
pub use layout::{Core, Layout, Shape, number_list};
pub use lockstep_model::{BindTo, Level, MapBy, MapPolicy, MapRules};
use network::Network;
pub use traffic::{Cost, Saving, Traffic};

use crate::Topology;

/// The most ranks in a job.
pub const MOST_RANKS: u32 = 1 << 24;
/// The most cores on all hosts together, when binding or `ppr` has to go through each host's cores.
const MOST_CORES_IN_ALL: usize = 1 << 24;

/// One of a job's programs.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The program's name in messages. It may be empty.
    pub name: String,
    /// The number of ranks. With `None` or 0, the mapping policy decides.
    pub ranks: Option<u32>,
    /// The program's own host list, which narrows the job's.
    pub hosts: Option<Hosts>,
}

impl Program {
    /// A nameless program that may run on any host.
    pub fn of(ranks: u32) -> Self {
        Self { ranks: Some(ranks), ..Self::default() }
    }
}

/// All inputs of a mapping.
#[derive(Clone, Copy)]
pub struct Request<'hosts, 'a> {
    /// The job's hosts.
    pub hosts: &'hosts Hosts,
    /// The job's programs, in rank order.
    pub programs: &'a [Program],
    /// How to map and bind.
    pub rules: MapRules,
    /// The name of the launching machine, which [`MapBy::no_local`] leaves out.
    pub local_host: Option<&'a str>,
    /// If given, hosts are ordered by network distance.
    pub topology: Option<&'a Topology>,
    /// If given, ranks that exchange much data are put close together.
    pub traffic: Option<&'a Traffic>,
}

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rank {
    /// The index of the rank's host in the job's list.
    pub host: usize,
    /// The index of the rank's program in the job.
    pub program: usize,
    /// The rank's cores, as indices into its host's [`HostLayout`]. `None` if it is unbound.
    pub cores: Option<Range<usize>>,
}

/// Where every rank runs.
#[derive(Clone, Debug)]
pub struct Mapping<'hosts> {
    hosts: &'hosts Hosts,
    ranks: Vec<Rank>,
    local_host: Option<String>,
    saving: Option<Saving>,
    warnings: Vec<String>,
}

impl<'hosts, 'a> Request<'hosts, 'a> {
    /// A request with no topology and no measured traffic.
    pub fn new(hosts: &'hosts Hosts, programs: &'a [Program], rules: MapRules) -> Self {
        Self { hosts, programs, rules, local_host: None, topology: None, traffic: None }
    }

    /// Maps all ranks, or fails without a partial result.
    pub fn map(&self) -> Result<Mapping<'hosts>, MapError> {
        let looks_inside = self.rules.binding().is_some()
            || matches!(self.rules.map_by.policy, MapPolicy::Per(..));
        let cores: usize = self.hosts.iter().map(|host| host.layout.cores().len()).sum();
        if looks_inside && cores > MOST_CORES_IN_ALL {
            return Err(MapError::TooManyCores { cores });
        }
        let network = Network::new(self.hosts, self.topology);
        let mut ranks = deal::deal(self, &network)?;
        binding::bind(self.hosts, self.rules, &mut ranks)?;
        let saving = match self.traffic {
            Some(traffic) => Some(traffic::rearrange(self, traffic, &network, &mut ranks)?),
            None => None,
        };
        let (hosts, local_host) = (self.hosts, self.local_host.map(str::to_owned));
        let mut mapping = Mapping { hosts, ranks, local_host, saving, warnings: Vec::new() };
        mapping.warn("have more ranks than slots", |_, host, ranks| ranks > host.slots as usize);
        mapping.warn("are not in the topology, and count as far from all others", |index, _, _| {
            !network.has(index)
        });
        Ok(mapping)
    }
}

impl<'hosts> Mapping<'hosts> {
    /// The ranks, in rank order.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// A rank's host.
    pub fn host(&self, rank: &Rank) -> &'hosts Host {
        &self.hosts[rank.host]
    }

    /// The cores that a rank is confined to, unless it is unbound.
    pub fn cores(&self, rank: &Rank) -> Option<&'hosts [Core]> {
        Some(&self.host(rank).layout.cores()[rank.cores.clone()?])
    }

    /// The hosts that have ranks, in list order, each with its ranks in ascending order.
    pub fn by_host(&self) -> impl Iterator<Item = (&'hosts Host, Vec<u32>)> + use<'hosts> {
        let mut ranks = vec![Vec::new(); self.hosts.len()];
        for (number, rank) in (0..).zip(&self.ranks) {
            ranks[rank.host].push(number);
        }
        self.hosts.iter().zip(ranks).filter(|(_, ranks)| !ranks.is_empty())
    }

    /// The same mapping with no rank bound, for a caller that does its own binding.
    pub fn unbound(mut self) -> Self {
        self.ranks.iter_mut().for_each(|rank| rank.cores = None);
        self
    }

    /// What mapping by traffic gained, if it was asked for.
    pub fn saving(&self) -> Option<Saving> {
        self.saving
    }

    /// Warnings for the user about a mapping that is allowed but suspicious.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Adds a warning that lists the used hosts for which `is_odd(index, host, ranks)` holds.
    fn warn(&mut self, what: &str, is_odd: impl Fn(usize, &Host, usize) -> bool) {
        const SHOWN: usize = 8;
        let mut counts = vec![0; self.hosts.len()];
        self.ranks.iter().for_each(|rank| counts[rank.host] += 1);
        let odd: Vec<&str> = (self.hosts.iter().zip(counts).enumerate())
            .filter(|&(index, (host, ranks))| ranks > 0 && is_odd(index, host, ranks))
            .map(|(_, (host, _))| host.name.as_str())
            .collect();
        let more = match odd.len() {
            0 => return,
            1..=SHOWN => String::new(),
            all => format!(" and {} more", all - SHOWN),
        };
        let names = odd[..odd.len().min(SHOWN)].join(", ");
        self.warnings.push(format!("these hosts {what}: {names}{more}"));
    }
}
