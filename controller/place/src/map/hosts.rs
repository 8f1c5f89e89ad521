//! A job's hosts, and parsers for host lists given in options or environment variables.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::Deref;

use lockstep_text::quote;

use super::HostLayout;
use super::limits::MAX_MAPPED_RANKS;
use crate::hostlist::{self, MAX_NAME_LENGTH, MAX_NAMES};

/// A machine that ranks may run on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// The host's name or address.
    pub name: String,
    /// The user that the launcher logs in as.
    pub user: Option<String>,
    /// The port of the host's ssh server, if it is not the default.
    pub port: Option<u16>,
    /// The soft limit of ranks, which oversubscription may exceed.
    pub slots: u32,
    /// The hard limit of ranks.
    pub max_slots: Option<u32>,
    /// The host's cores.
    pub layout: HostLayout,
}

impl Host {
    /// A host with no hard limit.
    pub fn new(name: impl Into<String>, slots: u32, layout: HostLayout) -> Self {
        Self { name: name.into(), user: None, port: None, slots, max_slots: None, layout }
    }

    /// `NAME:COUNT`, with an IPv6 address in brackets so that the count is not its last group.
    pub(super) fn counted(&self, count: usize) -> String {
        let name = &self.name;
        if is_ipv6(name) { format!("[{name}]:{count}") } else { format!("{name}:{count}") }
    }

    /// Whether this is the machine called `name`, with or without its domain.
    pub(super) fn is_local(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case("localhost")
            || self.name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
            || without_domain(&self.name).eq_ignore_ascii_case(without_domain(name))
    }
}

/// One entry of the round robin when mapping by slot: a host, and how many ranks it gets each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HostTurn {
    pub host: usize,
    pub slots: u32,
}

/// Distinct hosts, in the order of their first mention. Names are compared without case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts {
    hosts: Vec<Host>,
    places: HashMap<String, usize>,
    excluded: HashSet<String>,
    /// One turn for each line of a Hydra file. With `None`, each host has one turn.
    turns: Option<Vec<HostTurn>>,
}

impl Deref for Hosts {
    type Target = [Host];

    fn deref(&self) -> &[Host] {
        &self.hosts
    }
}

/// The slots of a repeated host add up.
impl FromIterator<Host> for Hosts {
    fn from_iter<I: IntoIterator<Item = Host>>(hosts: I) -> Self {
        let mut all = Self::default();
        for host in hosts {
            all.add(host);
        }
        all
    }
}

impl Hosts {
    /// Reads Open MPI's `-host`: `a,a,b` or `a:2,b`. Names may be host list expressions.
    pub fn from_list(text: &str, layout: &HostLayout) -> Result<Self, String> {
        // Brackets mean a range in a host list, so a list with IPv6 addresses is split at commas
        // and not expanded.
        let has_addresses = text.split(',').any(|entry| split_address(entry.trim()).is_some());
        let entries = match has_addresses {
            true => text.split(',').map(|entry| entry.trim().into()).collect(),
            false => hostlist::expand(text).map_err(|error| error.to_string())?,
        };
        let host = |entry: &String| {
            let (name, slots) = split_count(entry)?;
            check_name(name)?;
            Ok(Host::new(name, slots.unwrap_or(1), layout.clone()))
        };
        entries.iter().map(host).collect()
    }

    /// Reads a Slurm allocation, as in `cn[1-3]` and `16(x2),8`. Without counts a host has one slot.
    pub fn from_slurm(
        nodes: &str,
        counts: Option<&str>,
        layout: &HostLayout,
    ) -> Result<Self, String> {
        let names = hostlist::expand(nodes).map_err(|error| error.to_string())?;
        names.iter().try_for_each(|name| check_name(name))?;
        let counts = counts.map_or_else(|| Ok(vec![1; names.len()]), slurm_counts)?;
        if counts.len() != names.len() {
            return Err(format!("there are {} hosts but {} counts", names.len(), counts.len()));
        }
        let host = |(name, slots)| Host::new(name, slots, layout.clone());
        Ok(names.into_iter().zip(counts).map(host).collect())
    }

    /// The index of the host with this name.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.places.get(&name.to_ascii_lowercase()).copied()
    }

    /// Adds a host, or merges it into the known host of that name. Returns its index.
    pub(super) fn add(&mut self, host: Host) -> usize {
        let place = *self.places.entry(host.name.to_ascii_lowercase()).or_insert(self.hosts.len());
        match self.hosts.get_mut(place) {
            Some(known) => {
                known.slots = known.slots.saturating_add(host.slots);
                known.max_slots = host.max_slots.or(known.max_slots);
                known.user = host.user.or(known.user.take());
                known.port = host.port.or(known.port);
            }
            None => self.hosts.push(host),
        }
        place
    }

    pub(super) fn get_mut(&mut self, place: usize) -> &mut Host {
        &mut self.hosts[place]
    }

    pub(super) fn add_turn(&mut self, turn: HostTurn) {
        self.turns.get_or_insert_default().push(turn);
    }

    /// Keeps ranks off this host, wherever it is named.
    pub(super) fn exclude(&mut self, name: &str) {
        self.excluded.insert(name.to_ascii_lowercase());
    }

    pub(super) fn excludes(&self, name: &str) -> bool {
        !self.excluded.is_empty() && self.excluded.contains(&name.to_ascii_lowercase())
    }

    /// The turns of one round over the hosts in `ring`. With `as_listed`, a Hydra file's lines keep
    /// their order.
    pub(super) fn turns(&self, ring: &[usize], as_listed: bool) -> Vec<HostTurn> {
        let Some(listed) = self.turns.as_ref().filter(|_| as_listed) else {
            return ring.iter().map(|&host| HostTurn { host, slots: self[host].slots }).collect();
        };
        let wanted: HashSet<usize> = ring.iter().copied().collect();
        let mut turns = listed.clone();
        turns.retain(|turn| wanted.contains(&turn.host));
        let start = turns.iter().position(|turn| Some(&turn.host) == ring.first());
        turns.rotate_left(start.unwrap_or(0));
        turns
    }
}

/// A host's name up to its first dot. An address is left whole.
pub(super) fn without_domain(name: &str) -> &str {
    match name.split_once('.') {
        Some((short, _)) if name.parse::<IpAddr>().is_err() => short,
        _ => name,
    }
}

/// Splits `host:4` or `[::1]:4` into name and count. A bare IPv6 address is not split at its
/// colons.
pub(super) fn split_count(entry: &str) -> Result<(&str, Option<u32>), String> {
    let (name, count) = match (split_address(entry), entry.split_once(':')) {
        (Some((address, "")), _) => (address, None),
        (Some((address, rest)), _) => (address, Some(rest.strip_prefix(':').unwrap_or(entry))),
        (None, Some((_, rest))) if rest.contains(':') && !is_ipv6(entry) => {
            return Err(format!(
                "{} is not an IPv6 address; write one with a count as [ADDRESS]:COUNT",
                quote(entry)
            ));
        }
        (None, Some((name, count))) if !is_ipv6(entry) => (name, Some(count)),
        _ => (entry, None),
    };
    Ok((name, count.map(slot_count).transpose()?))
}

/// The IPv6 address in brackets that an entry starts with, and what follows it.
pub(super) fn split_address(entry: &str) -> Option<(&str, &str)> {
    entry.strip_prefix('[')?.split_once(']').filter(|(address, _)| is_ipv6(address))
}

/// Whether `name` is an IPv6 address. A link-local address may end in its interface, as in
/// `fe80::1%eth0`.
pub(super) fn is_ipv6(name: &str) -> bool {
    let (address, zone) = name.split_once('%').unzip();
    address.unwrap_or(name).parse::<Ipv6Addr>().is_ok() && zone.is_none_or(is_plain)
}

fn is_plain(name: &str) -> bool {
    (1..=MAX_NAME_LENGTH).contains(&name.len())
        && !name.starts_with('-')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub(super) fn slot_count(text: &str) -> Result<u32, String> {
    let count = text.trim().parse().ok().filter(|&count| count <= MAX_MAPPED_RANKS);
    count.ok_or_else(|| {
        format!("expected a count from 0 to {MAX_MAPPED_RANKS}, not {}", quote(text))
    })
}

/// Refuses special characters, because names end up in launchers' files and on ssh's command line.
pub(super) fn check_name(name: &str) -> Result<(), String> {
    if is_plain(name) || is_ipv6(name) {
        return Ok(());
    }
    Err(format!("{} is not a name: use letters, digits, '-', '_' and '.'", quote(name)))
}

fn slurm_counts(text: &str) -> Result<Vec<u32>, String> {
    let mut counts = Vec::new();
    for item in text.split(',').map(str::trim) {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, times) = repeated.unwrap_or((item, "1"));
        let total = counts.len() + slot_count(times)? as usize;
        if total > MAX_NAMES {
            return Err(format!("there are more than {MAX_NAMES} counts"));
        }
        counts.resize(total, slot_count(count)?);
    }
    Ok(counts)
}
