//! Notices jobs in which every rank has long been in one call, and lists a job's ranks for a look.
//!
//! Probes that saw the calls begin settle it for nothing. Where they were shed or came too late, a
//! job that has gone quiet is looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lockstep_abi::FunctionSet;
use lockstep_model::look::{Look, RankLook, Stance};
use lockstep_model::{Phase, RankTotals};
use lockstep_sys::clock::monotonic_ns;

use super::{Message, ProcessId, Watcher};
use crate::account::jobs::{Contribution, JobKey};
use crate::inspect::{CallProgress, ListedRank, ProbeCounters, Roster};
use crate::service::process::Process;
use crate::service::workers;

/// A job is not called stalled, or looked at, before it has been quiet for this long.
const QUIET_S: f64 = 3.0;
const LOOK: Duration = Duration::from_millis(300);
/// A call that no probe saw begin can also end unseen, so a look is repeated this often.
const LOOK_AGAIN_NS: u64 = 20_000_000_000;
const MOST_LOOKS: usize = 4;
const UNDER_WAY: u64 = u64::MAX;

/// A stretch in which a rank's probes have seen nothing.
#[derive(Default)]
struct Quiet {
    progress: CallProgress,
    /// On the rank's clock.
    since: u64,
    /// What the latest look in this stretch found.
    stance: Option<Stance>,
    /// Whether that was outside MPI, which it cannot enter unseen.
    is_outside: bool,
    /// Whether it began with probes shed. A call from then stays unseen, even once they are back.
    follows_gap: bool,
}

#[derive(Default)]
pub(super) struct Stalls {
    quiet: BTreeMap<ProcessId, Quiet>,
    /// When each job may next be looked at.
    next_look: BTreeMap<JobKey, u64>,
}

impl Stalls {
    fn counters(&self, process: &Process) -> Option<ProbeCounters> {
        let rank = process.rank.as_ref().ok()?;
        let (progress, now) = (ProbeCounters::progress(&rank.clock), rank.clock.moment().now);
        let quiet =
            self.quiet.get(&(process.pid, process.serial)).filter(|it| it.progress == progress);
        let has_gaps = !(rank.coverage.sampled | rank.uncounted).is_empty()
            || quiet.is_some_and(|it| it.follows_gap);
        Some(ProbeCounters {
            clock: rank.clock.clone(),
            counted: match rank.coverage.shed.is_empty() {
                true => rank.functions - rank.uncounted,
                false => FunctionSet::default(),
            },
            // Late probes know all from the first call that they see begin.
            is_complete: rank.has_started() && !has_gaps && (progress.0 > 0 || !rank.attached_late),
            progress,
            steady_since: quiet.map_or(now, |quiet| quiet.since),
        })
    }

    fn stance(&self, process: &Process) -> Option<Stance> {
        let quiet = self.quiet.get(&(process.pid, process.serial))?;
        quiet
            .stance
            .filter(|_| self.counters(process).is_some_and(|it| it.progress == quiet.progress))
    }

    /// For how long a rank is known to have been in its present call.
    fn blocked_s(&self, process: &Process) -> Option<f64> {
        let counters = self.counters(process)?;
        match counters.call() {
            Some((_, for_s)) => Some(for_s),
            None => counters.steady_s().filter(|_| self.stance(process) == Some(Stance::Blocked)),
        }
    }

    /// Whether it is a rank that has not finished, or one that was found in a call.
    fn takes_part(&self, process: &Process) -> bool {
        let has_finished = process.rank.as_ref().is_ok_and(|rank| rank.has_finished());
        let is_rank = process.is_running() || self.stance(process).is_some();
        !has_finished && self.stance(process) != Some(Stance::Finalized) && is_rank
    }
}

impl Watcher {
    fn by_job(&self) -> BTreeMap<JobKey, Vec<&Process>> {
        let mut jobs: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.processes
            .values()
            .for_each(|process| jobs.entry(process.job).or_default().push(process));
        jobs
    }

    pub(super) fn watch_for_stalls(&mut self) {
        let mut before = std::mem::take(&mut self.stalls.quiet);
        for process in self.processes.values() {
            let Ok(rank) = &process.rank else { continue };
            let (id, progress) =
                ((process.pid, process.serial), ProbeCounters::progress(&rank.clock));
            let fresh = || Quiet { progress, since: rank.clock.moment().now, ..Quiet::default() };
            let kept = before
                .remove(&id)
                .filter(|it| it.progress == progress && rank.coverage.shed.is_empty());
            let mut quiet = kept.unwrap_or_else(fresh);
            quiet.follows_gap |= !rank.coverage.sampled.is_empty();
            self.stalls.quiet.insert(id, quiet);
        }
        let jobs = self.by_job();
        let due: Vec<JobKey> =
            jobs.iter().filter(|(key, it)| self.is_due(key, it)).map(|it| *it.0).collect();
        let live: BTreeSet<JobKey> = jobs.into_keys().collect();
        self.stalls.next_look.retain(|key, _| live.contains(key));
        let under_way = self.stalls.next_look.values().filter(|&&at| at == UNDER_WAY).count();
        for key in due.into_iter().take(MOST_LOOKS.saturating_sub(under_way)) {
            let Some(roster) = self.roster_of(key) else { continue };
            self.stalls.next_look.insert(key, UNDER_WAY);
            let outbox = self.outbox.clone();
            tokio::spawn(async move {
                let look = workers::race(move || roster.watch(LOOK, 0)).await.unwrap_or_default();
                drop(outbox.send(Message::Looked(key, look)).await);
            });
        }
    }

    /// Whether a job is quiet, and only a look can tell whether it is stalled.
    fn is_due(&self, key: &JobKey, processes: &[&Process]) -> bool {
        let is_live =
            |process: &&&Process| process.rank.as_ref().is_ok_and(|it| !it.has_finished());
        let counters: Vec<ProbeCounters> =
            processes.iter().filter(is_live).filter_map(|it| self.stalls.counters(it)).collect();
        let quiet = |it: &&Process| self.stalls.quiet.get(&(it.pid, it.serial));
        self.stalls.next_look.get(key).is_none_or(|&at| at <= monotonic_ns())
            && !processes.iter().filter_map(quiet).any(|quiet| quiet.is_outside)
            && counters.iter().all(|it| it.steady_s().is_some_and(|steady_s| steady_s >= QUIET_S))
            && counters.iter().all(|it| !it.is_complete || it.call().is_some())
            && counters.iter().any(|it| !it.is_complete)
    }

    pub(super) fn on_looked(&mut self, key: JobKey, look: &Look) {
        self.stalls.next_look.insert(key, monotonic_ns() + LOOK_AGAIN_NS);
        let is_in_mpi = look.ranks.iter().any(|rank| rank.function.is_some());
        for process in self.processes.values().filter(|process| process.job == key) {
            let seen = look.ranks.iter().find(|rank| rank.pid == process.pid);
            // A stretch that began during the look is not the one that was looked at.
            let steady_s = self.stalls.counters(process).and_then(|counters| counters.steady_s());
            if let Some(quiet) = self.stalls.quiet.get_mut(&(process.pid, process.serial)) {
                let seen = seen.filter(|_| steady_s.is_some_and(|steady_s| steady_s >= QUIET_S));
                quiet.stance = seen.map(|rank| rank.stance).filter(|_| is_in_mpi);
                quiet.is_outside = seen.is_some_and(|rank| {
                    rank.function.is_none()
                        && [Stance::Computing, Stance::Asleep].contains(&rank.stance)
                });
            }
        }
    }

    /// Adds what is known of stalls to what each process contributes, in the order of `processes`.
    pub(super) fn mark_stalls(&self, contributions: &mut [Contribution]) {
        let stalled_s = |processes: Vec<&Process>| {
            let ranks =
                processes.into_iter().filter(|it| it.rank.is_err() || self.stalls.takes_part(it));
            let least = ranks.map(|it| self.stalls.blocked_s(it).unwrap_or(0.0)).reduce(f64::min);
            least.filter(|&least| least >= QUIET_S).unwrap_or(0.0)
        };
        let jobs: BTreeMap<_, _> =
            self.by_job().into_iter().map(|(key, processes)| (key, stalled_s(processes))).collect();
        for (process, contribution) in self.processes.values().zip(contributions) {
            // No probe of a rank that hung before we came will ever be hit.
            if let (Contribution::Nothing, Some(stance), Ok(rank)) =
                (&contribution, self.stalls.stance(process), &process.rank)
            {
                let phase = phase(stance);
                let totals =
                    RankTotals { pid: process.pid, phase, partial: true, ..Default::default() };
                *contribution = Contribution::Rank(rank.route(), totals);
            }
            if let Contribution::Rank(_, totals) = contribution {
                totals.stalled_s =
                    if self.stalls.takes_part(process) { jobs[&process.job] } else { 0.0 };
            }
        }
    }

    pub(super) fn roster(&self, id: &str) -> Option<Roster> {
        let is_wanted = |key: &JobKey| self.jobs.record(*key).is_some_and(|it| it.id == id);
        self.roster_of(self.processes.values().map(|process| process.job).find(is_wanted)?)
    }

    fn roster_of(&self, key: JobKey) -> Option<Roster> {
        let record = self.jobs.record(key)?;
        let mut roster = Roster::default();
        // Only the worlds that still run are numbered.
        let mut worlds = Vec::new();
        for process in self.processes.values().filter(|process| process.job == key) {
            let identity = &process.identity;
            let world = (identity.launcher, identity.namespace.clone());
            let index = worlds.iter().position(|known| *known == world).unwrap_or_else(|| {
                worlds.push(world);
                worlds.len() - 1
            });
            let member = ListedRank::new(process.pid, identity, index as u32, record.host);
            let opts_out = process.is_refused_as("opted_out");
            roster
                .admit(ListedRank { counters: self.stalls.counters(process), ..member }, opts_out);
            roster.program.get_or_insert_with(|| identity.program.clone());
        }
        let ended = record.ended.iter().filter_map(|rank| {
            let world = record.worlds.get(rank.world as usize)?;
            Some(RankLook {
                rank: rank.rank,
                world: worlds.iter().position(|live| live == world)? as u32,
                host: rank.host.clone(),
                pid: rank.pid,
                stance: if rank.finalized { Stance::Finalized } else { Stance::Died },
                ..RankLook::default()
            })
        });
        roster.settled.extend(ended);
        Some(roster)
    }
}

fn phase(stance: Stance) -> Phase {
    match stance {
        Stance::Blocked | Stance::Polling => Phase::Waiting,
        Stance::Progressing => Phase::Communicating,
        Stance::Computing => Phase::Computing,
        Stance::InIo => Phase::Io,
        Stance::Frozen => Phase::Frozen,
        Stance::Starting => Phase::Starting,
        Stance::Finalized | Stance::Died => Phase::Finished,
        Stance::Asleep | Stance::Stopped | Stance::FrozenByOther | Stance::Unknown => Phase::Idle,
    }
}
