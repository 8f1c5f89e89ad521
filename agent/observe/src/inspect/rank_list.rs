//! Lists the processes of one job on this machine, for an inspection.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use lockstep_model::look::RankLook;
use lockstep_sys::process::family;

use super::address_space::AddressSpace;
use super::counters::ProbeCounters;
use crate::discover::{ProcessIdentity, ProcessVariables, ancestry};

/// A process that is, or may be, a rank.
#[derive(Clone, Debug)]
pub(crate) struct ListedRank {
    /// The process's identity. The inspection fills in the other fields.
    pub look: RankLook,
    pub uid: u32,
    pub counters: Option<ProbeCounters>,
}

impl ListedRank {
    pub fn new(pid: u32, identity: &ProcessIdentity, world: u32, host: &str) -> Self {
        let look = RankLook {
            rank: identity.rank.unwrap_or(0),
            world,
            world_size: if identity.rank.is_some() { identity.world_size } else { Some(1) },
            host: host.into(),
            pid,
            ..RankLook::default()
        };
        Self { look, uid: identity.uid, counters: None }
    }
}

/// The ranks of one job on this machine, ready to be [inspected](Self::inspect).
#[derive(Clone, Debug, Default)]
pub struct Roster {
    pub(crate) program: Option<String>,
    pub(crate) members: Vec<ListedRank>,
    /// Ranks that are reported without being sampled: they have ended, or have opted out.
    pub(crate) settled: Vec<RankLook>,
}

impl Roster {
    /// Finds the job that a process is a rank of or has launched, without an observer. Blocks.
    pub fn around(pid: u32, host: &str) -> io::Result<Self> {
        let files = Rc::default();
        let has_mpi = |pid| AddressSpace::open(pid, &files).map(|space| space.has_mpi());
        let identify = |pid| {
            let environment = ProcessVariables::of(pid);
            Some((pid, ProcessIdentity::of(&ancestry(pid), &environment)?, environment.opts_out()))
        };
        let (_, own, _) = identify(pid).ok_or(io::ErrorKind::NotFound)?;
        let top = if has_mpi(pid)? || own.rank.is_some() { own.launcher.pid } else { pid };
        let pids: BTreeSet<u32> = family(top).iter().map(|it| it.pid.cast_unsigned()).collect();
        let ranks = pids.into_iter().filter(|&pid| has_mpi(pid).unwrap_or(false));

        let (mut roster, mut worlds) = (Self::default(), BTreeMap::new());
        for (pid, identity, opts_out) in ranks.filter_map(identify) {
            let next = worlds.len() as u32;
            let world =
                *worlds.entry((identity.launcher, identity.namespace.clone())).or_insert(next);
            roster.admit(ListedRank::new(pid, &identity, world, host), opts_out);
            roster.program.get_or_insert(identity.program);
        }
        Ok(roster)
    }

    pub(crate) fn admit(&mut self, member: ListedRank, opts_out: bool) {
        if opts_out {
            let obstacle = Some("it has LOCKSTEP_OBSERVE=off".into());
            self.settled.push(RankLook { obstacle, ..member.look });
        } else {
            self.members.push(member);
        }
    }

    /// The rank and the process id of each listed process.
    pub fn ranks(&self) -> Vec<(u32, u32)> {
        let looks = self.members.iter().map(|member| &member.look).chain(&self.settled);
        looks.map(|look| (look.rank, look.pid)).collect()
    }
}
