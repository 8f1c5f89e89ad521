//! Lists the processes of one job on this machine, for an inspection.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use lockstep_model::inspection::RankInspection;
use lockstep_sys::process::{ancestry, family};

use super::address_space::AddressSpace;
use super::counters::ProbeCounters;
use crate::discover::{ProcessIdentity, ProcessVariables};

/// A process that is, or may be, a rank.
#[derive(Clone, Debug)]
pub(crate) struct ListedRank {
    /// The process's identity. The inspection fills in the other fields.
    pub inspection: RankInspection,
    pub uid: u32,
    pub counters: Option<ProbeCounters>,
}

impl ListedRank {
    pub fn new(pid: u32, identity: &ProcessIdentity, world: u32, host: &str) -> Self {
        let inspection = RankInspection {
            rank: identity.rank.unwrap_or(0),
            world,
            world_size: if identity.rank.is_some() { identity.world_size } else { Some(1) },
            host: host.into(),
            pid,
            ..RankInspection::default()
        };
        Self { inspection, uid: identity.uid, counters: None }
    }
}

/// The ranks of one job on this machine, ready to be [inspected](Self::inspect).
#[derive(Clone, Debug, Default)]
pub struct RankList {
    pub(crate) program: Option<String>,
    pub(crate) members: Vec<ListedRank>,
    /// Ranks that are reported without being sampled: they have ended, or have opted out.
    pub(crate) settled: Vec<RankInspection>,
}

impl RankList {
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

        let (mut rank_list, mut worlds) = (Self::default(), BTreeMap::new());
        for (pid, identity, opts_out) in ranks.filter_map(identify) {
            let next = worlds.len() as u32;
            let world =
                *worlds.entry((identity.launcher, identity.namespace.clone())).or_insert(next);
            rank_list.admit(ListedRank::new(pid, &identity, world, host), opts_out);
            rank_list.program.get_or_insert(identity.program);
        }
        Ok(rank_list)
    }

    pub(crate) fn admit(&mut self, member: ListedRank, opts_out: bool) {
        if opts_out {
            let obstacle = Some("it has LOCKSTEP_OBSERVE=off".into());
            self.settled.push(RankInspection { obstacle, ..member.inspection });
        } else {
            self.members.push(member);
        }
    }

    /// The rank and the process id of each listed process.
    pub fn ranks(&self) -> Vec<(u32, u32)> {
        let inspections = self.members.iter().map(|member| &member.inspection).chain(&self.settled);
        inspections.map(|inspection| (inspection.rank, inspection.pid)).collect()
    }
}
