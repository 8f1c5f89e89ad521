//! Runs the stages of a mapping, and holds the result.

use lockstep_model::MapPolicy;

use super::error::MapError;
use super::hosts::{Host, Hosts};
use super::layout::HostCore;
use super::limits::MAX_CORES_IN_ALL;
use super::network::HostDistances;
use super::rank::MappedRank;
use super::request::MapRequest;
use super::traffic::{self, TrafficSaving};
use super::{assign, binding};

/// Where every rank runs.
#[derive(Clone, Debug)]
pub struct RankMapping<'hosts> {
    pub(super) hosts: &'hosts Hosts,
    pub(super) ranks: Vec<MappedRank>,
    pub(super) local_host: Option<String>,
    saving: Option<TrafficSaving>,
    warnings: Vec<String>,
}

impl<'hosts> MapRequest<'hosts, '_> {
    /// Maps all ranks, or fails without a partial result.
    pub fn map(&self) -> Result<RankMapping<'hosts>, MapError> {
        let looks_inside = self.rules.binding().is_some()
            || matches!(self.rules.map_by.policy, MapPolicy::Per(..));
        let cores: usize = self.hosts.iter().map(|host| host.layout.cores().len()).sum();
        if looks_inside && cores > MAX_CORES_IN_ALL {
            return Err(MapError::TooManyCores { cores });
        }
        let network = HostDistances::new(self.hosts, self.topology);
        let mut ranks = assign::assign(self, &network)?;
        binding::bind(self.hosts, self.rules, &mut ranks)?;
        let saving = match self.traffic {
            Some(traffic) => Some(traffic::rearrange(self, traffic, &network, &mut ranks)?),
            None => None,
        };
        let (hosts, local_host) = (self.hosts, self.local_host.map(str::to_owned));
        let mut mapping = RankMapping { hosts, ranks, local_host, saving, warnings: Vec::new() };
        mapping.warn("have more ranks than slots", |_, host, ranks| ranks > host.slots as usize);
        mapping.warn("are not in the topology, and count as far from all others", |index, _, _| {
            !network.has(index)
        });
        Ok(mapping)
    }
}

impl<'hosts> RankMapping<'hosts> {
    /// The ranks, in rank order.
    pub fn ranks(&self) -> &[MappedRank] {
        &self.ranks
    }

    /// A rank's host.
    pub fn host(&self, rank: &MappedRank) -> &'hosts Host {
        &self.hosts[rank.host]
    }

    /// The cores that a rank is confined to, unless it is unbound.
    pub fn cores(&self, rank: &MappedRank) -> Option<&'hosts [HostCore]> {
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
        for rank in &mut self.ranks {
            rank.cores = None;
        }
        self
    }

    /// What mapping by traffic gained, if it was asked for.
    pub fn saving(&self) -> Option<TrafficSaving> {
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
        for rank in &self.ranks {
            counts[rank.host] += 1;
        }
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
