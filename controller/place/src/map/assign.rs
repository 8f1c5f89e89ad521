//! Assigns ranks to hosts, as `--map-by` asks.

use std::iter::repeat_n;

use super::error::MapError;
use super::hosts::HostTurn;
use super::limits::MAX_MAPPED_RANKS;
use super::network::HostDistances;
use super::rank::MappedRank;
use super::{Level, MapPolicy, MapProgram, MapRequest};

/// Assigns every rank a host. Cores are bound later.
pub(super) fn assign(
    request: &MapRequest,
    network: &HostDistances,
) -> Result<Vec<MappedRank>, MapError> {
    let mut assigner =
        HostAssigner { request, network, used: vec![0; request.hosts.len()], next_start: None };
    let mut ranks = Vec::new();
    for (place, program) in request.programs.iter().enumerate() {
        let name = match (program.name.as_str(), request.programs.len()) {
            ("", 1) => "the job".into(),
            ("", _) => format!("program {}", place + 1),
            (name, _) => name.into(),
        };
        let ring = assigner.ring(program, &name)?;
        let count = assigner.count(program, &name, &ring)?;
        if ranks.len() + count as usize > MAX_MAPPED_RANKS as usize {
            return Err(MapError::TooManyRanks);
        }
        let hosts = assigner.place(&name, count, &ring)?;
        ranks.extend(hosts.into_iter().map(|host| MappedRank {
            host,
            program: place,
            cores: None,
        }));
    }
    Ok(ranks)
}

/// The state that carries over from one program to the next. Hosts are identified by their index in
/// the job's list.
struct HostAssigner<'a> {
    request: &'a MapRequest<'a, 'a>,
    network: &'a HostDistances<'a>,
    used: Vec<u32>,
    /// The host at which the next program starts.
    next_start: Option<usize>,
}

impl HostAssigner<'_> {
    fn policy(&self) -> MapPolicy {
        self.request.rules.map_by.policy
    }

    fn free_slots(&self, host: usize) -> u32 {
        self.request.hosts[host].slots.saturating_sub(self.used[host])
    }

    /// How many more ranks a host can take before it is full.
    fn room(&self, host: usize) -> u32 {
        let limit = self.request.hosts[host].max_slots.unwrap_or(u32::MAX);
        let soft =
            if self.request.rules.map_by.oversubscribe { limit } else { self.free_slots(host) };
        soft.min(limit.saturating_sub(self.used[host]))
    }

    /// The number of ranks that `ppr:COUNT:PART` gives a host; `None` under other policies.
    fn quota(&self, host: usize) -> Option<u32> {
        let MapPolicy::Per(ranks, level) = self.policy() else { return None };
        let domains = self.request.hosts[host].layout.domains(level).len();
        Some(ranks.get().saturating_mul(domains as u32))
    }

    /// The hosts that a program may use, in the order in which they get ranks.
    fn ring(&self, program: &MapProgram, name: &str) -> Result<Vec<usize>, MapError> {
        let MapRequest { hosts, rules, local_host, .. } = *self.request;
        let own = program.hosts.as_ref();
        let mut asked_for = own.into_iter().flat_map(|own| own.iter());
        if let Some(host) = asked_for.find(|host| hosts.find(&host.name).is_none()) {
            return Err(MapError::UnknownHost { program: name.into(), host: host.name.clone() });
        }
        let is_allowed = |&place: &usize| {
            let host = &hosts[place];
            // A list with nothing but exclusions allows all other hosts.
            let is_listed = own.is_none_or(|own| own.is_empty() || own.find(&host.name).is_some());
            let is_excluded = own.into_iter().chain([hosts]).any(|list| list.excludes(&host.name));
            let is_local = rules.map_by.no_local && local_host.is_some_and(|it| host.is_local(it));
            is_listed && !is_excluded && !is_local
        };
        let mut ring: Vec<usize> = (0..hosts.len()).filter(is_allowed).collect();

        let start = ring.iter().position(|&host| Some(host) == self.next_start);
        ring.rotate_left(start.unwrap_or(0));
        match ring.first() {
            None => return Err(MapError::NoHosts { program: name.into() }),
            Some(&first) if !self.network.has(first) => {
                return Err(MapError::NotInTopology { host: hosts[first].name.clone() });
            }
            Some(_) => ring = self.network.chain(ring),
        }
        let start = ring.iter().position(|&host| self.free_slots(host) > 0);
        ring.rotate_left(start.unwrap_or(0));
        Ok(ring)
    }

    /// A program's number of ranks, checked against what the policy allows.
    fn count(&self, program: &MapProgram, name: &str, ring: &[usize]) -> Result<u32, MapError> {
        let (policy, nodes, programs) = (self.policy(), ring.len(), self.request.programs.len());
        let given = program.ranks.filter(|&ranks| ranks > 0);
        if given.is_none() && programs > 1 {
            return Err(MapError::NoCount { program: name.into(), programs });
        }
        let given = given.or(self.request.traffic.map(|traffic| traffic.ranks()));
        let slots: u64 = ring.iter().map(|&host| u64::from(self.request.hosts[host].slots)).sum();

        let most = match policy {
            MapPolicy::Per(ranks, Level::Node) | MapPolicy::Node { per_node: Some(ranks) } => {
                let (per_node, average) = (ranks.get(), slots / nodes as u64);
                if per_node > 1 && u64::from(per_node) > average {
                    return Err(MapError::AboveAverage { per_node, average });
                }
                Some(u64::from(per_node) * nodes as u64)
            }
            _ => ring.iter().map(|&host| self.quota(host).map(u64::from)).sum(),
        };
        let count = match (given, most, policy) {
            (Some(wanted), Some(most), _) if u64::from(wanted) > most => {
                let program = name.into();
                return Err(MapError::BeyondPattern {
                    program,
                    wanted,
                    policy,
                    most,
                    nodes,
                    slots,
                });
            }
            (Some(wanted), ..) => wanted.into(),
            (None, Some(most), _) => most,
            (None, None, MapPolicy::Node { .. }) => nodes as u64,
            (None, None, MapPolicy::Across(_)) => {
                return Err(MapError::PolicyNeedsCount { policy });
            }
            (None, None, _) => slots,
        };
        match u32::try_from(count) {
            Ok(0) => Err(MapError::NoRanks { program: name.into() }),
            count => count.map_err(|_| MapError::TooManyRanks),
        }
    }

    /// The host of each of a program's ranks.
    fn place(&mut self, name: &str, count: u32, ring: &[usize]) -> Result<Vec<usize>, MapError> {
        let usable = |&host: &usize| self.room(host).min(self.quota(host).unwrap_or(u32::MAX));
        let room: u64 = ring.iter().map(usable).map(u64::from).sum();
        if room < count.into() {
            let (program, wanted) = (name.into(), count);
            return Err(match self.request.rules.map_by.oversubscribe {
                true => MapError::HardLimit { program, wanted, room },
                false => MapError::NoSlots { program, wanted, room },
            });
        }

        let policy = self.policy();
        let by_slot = matches!(policy, MapPolicy::Slot | MapPolicy::Across(_));
        let turns = self.request.hosts.turns(ring, by_slot && self.request.topology.is_none());
        let mut hosts = self.walk(turns, count as usize);
        if policy == MapPolicy::Balance {
            // Round robin has given even shares, with a full host's excess spread over the others.
            // Sorting makes each host's ranks consecutive.
            let mut order = vec![0; self.used.len()];
            for (place, &host) in ring.iter().enumerate() {
                order[host] = place;
            }
            hosts.sort_by_key(|&host| order[host]);
        }
        self.next_start = hosts.last().copied();
        if let MapPolicy::Node { .. } = policy {
            let mut from_last =
                ring.iter().cycle().skip_while(|&&host| Some(host) != self.next_start);
            self.next_start = from_last.nth(1).copied();
        }
        Ok(hosts)
    }

    /// Cycles through `turns` until `count` ranks are placed. The caller has checked that they fit.
    fn walk(&mut self, mut turns: Vec<HostTurn>, count: usize) -> Vec<usize> {
        let mut hosts = Vec::with_capacity(count);
        while hosts.len() < count {
            turns.retain(|&HostTurn { host, slots }| {
                let share = match (self.policy(), self.free_slots(host)) {
                    (MapPolicy::Node { .. } | MapPolicy::Balance, _) => 1,
                    (MapPolicy::Per(..), _) => self.quota(host).unwrap_or(1),
                    (_, 0) => slots.max(1),
                    (_, free) => slots.min(free),
                };
                let ranks = share.min(self.room(host)).min((count - hosts.len()) as u32);
                hosts.extend(repeat_n(host, ranks as usize));
                self.used[host] += ranks;
                self.room(host) > 0
            });
        }
        hosts
    }
}
