//! The messages between a controller and an agent.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Conclusion, Description, Heartbeat, InventoryEntry, JobId, JobTotals, LaunchRequest, Peer,
    SharingTotals, Time, UsageSample,
};

/// An order from the controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    /// Start a job. [`ToController::Ended`] or [`ToController::LaunchFailed`] always follows.
    Launch(Launch),
    /// Replace the plans.
    Plans(Plans),
    /// Thaw a job for good and ask it to end.
    Signal {
        /// The job.
        job: JobId,
        /// The signal's number.
        signal: i32,
        /// When the agent's whole process group had the signal, if it did, as by Ctrl-C. A job
        /// that was in the group then does not get it again.
        group_signalled_at: Option<Time>,
    },
    /// Thaw a job and kill all its processes.
    Kill(JobId),
    /// Get ready for a part in a job, and run nothing yet.
    Prepare(Box<LaunchRequest>),
    /// All the job's nodes are ready. The first runs the command, once however often it is told.
    Begin(JobId, Vec<Peer>),
    /// Know a job that something else started by this id.
    Track {
        /// The id.
        job: JobId,
        /// As in its [`ExternalJob`](crate::ExternalJob).
        local: String,
        /// Whether it may be frozen.
        adopted: bool,
    },
    /// The job's [`Conclusion`] is on the controller's disk, or the job is of no interest.
    Forget(JobId),
    /// Answered by [`ToController::JobInventory`].
    SendInventory,
}

/// A job to start, in the agent's directory and environment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// Its id.
    pub job: JobId,
    /// The program, looked up in `PATH`.
    pub program: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// Whether it reads the agent's standard input, and not `/dev/null`.
    pub stdin: bool,
    /// What the user's flags say of it. Nothing overrides them.
    pub flagged: Description,
    /// What its environment says, as far as is known. Its ranks' own may say otherwise.
    pub inherited: Description,
}

/// All that an agent is to freeze.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plans {
    /// One for each set of jobs that share cores. No job is in two.
    pub plans: Vec<Plan>,
    /// Jobs that stay frozen, with no lease.
    pub suspended: BTreeSet<JobId>,
    /// The jobs in them that run on other nodes too.
    pub spread: BTreeSet<JobId>,
    /// How often the controller wants a [`UsageSample`], if at all.
    pub usage_interval: Option<Duration>,
}

/// Who runs when. A job that the plan names is frozen outside its slots; any other is left alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// When the first slot began.
    pub epoch: Time,
    /// They follow each other and repeat.
    pub slots: Vec<Slot>,
    /// The end of the lease. From then on nothing is frozen.
    pub expires: Time,
}

/// A stretch of time for some jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The jobs that run.
    pub jobs: BTreeSet<JobId>,
    /// For how long.
    pub length: Duration,
    /// Whether a rank that waits in MPI is frozen until it is needed.
    pub parking: bool,
}

/// One occurrence of a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// The position in [`Plan::slots`].
    pub slot: usize,
    /// When it began.
    pub began: Time,
    /// When the next begins.
    pub ends: Time,
}

impl Plan {
    /// The turn at `now`, whatever the lease. `None` before the epoch, or if no slot has a length.
    pub fn turn_at(&self, now: Time) -> Option<Turn> {
        let round: u128 = self.slots.iter().map(|slot| slot.length.as_nanos()).sum();
        let into_round = now.0.checked_sub(self.epoch.0)?.as_nanos().checked_rem(round)?;
        let mut began = Time(now.0 - Duration::from_nanos_u128(into_round));
        self.slots.iter().enumerate().find_map(|(slot, Slot { length, .. })| {
            let turn = Turn { slot, began, ends: began + *length };
            began = turn.ends;
            (now < turn.ends).then_some(turn)
        })
    }

    /// The same turns on another clock, on which it is `there` when it is `here` on this one.
    pub fn translated(mut self, here: Time, there: Time) -> Self {
        // The other clock may have begun after the epoch, so the plan is made to start afresh.
        if let Some(turn) = self.turn_at(here) {
            self.slots.rotate_left(turn.slot);
            self.epoch = turn.began;
        }
        let translate = |time: Time| Time((there + time.0).since(here));
        Self { epoch: translate(self.epoch), expires: translate(self.expires), slots: self.slots }
    }

    /// Whether the job has a slot.
    pub fn names(&self, job: JobId) -> bool {
        self.slots.iter().any(|slot| slot.jobs.contains(&job))
    }
}

/// A fact from an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToController {
    /// Whether a job can be frozen has changed. At first it cannot.
    Schedulable {
        /// The job.
        job: JobId,
        /// Whether it can now.
        schedulable: bool,
    },
    /// What a job says of itself, at its launch and whenever that changes.
    Described(JobId, Description),
    /// What jobs that share cores have done.
    UsageSample(UsageSample),
    /// What the agent has done. It comes before each [`Ended`](Self::Ended).
    Totals(SharingTotals),
    /// A job has ended.
    Ended(JobEnd),
    /// A job could not be started.
    LaunchFailed {
        /// The job.
        job: JobId,
        /// As a shell has it: 127 if the program is missing, else 126.
        exit_code: u8,
        /// The cause, for people.
        reason: String,
    },
    /// Something that the user should hear of.
    Warning(String),
    /// Every job that the agent has a part in. The conclusions of those that have ended follow.
    JobInventory(Vec<InventoryEntry>),
    /// It is ready for a job, whose keeper listens here.
    Prepared(JobId, SocketAddr),
    /// It cannot get ready, for this reason. Nothing of the job is left.
    Refused(JobId, String),
    /// The job's command has been started.
    Begun(JobId),
    /// Its part in a job has ended. It says so on each connection until it is told to forget.
    Concluded(Box<Conclusion>),
    /// The news of each second.
    Heartbeat(Heartbeat),
}

/// How a job's first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

impl Exit {
    /// As a shell has it: 128+N for signal N.
    pub const fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal,
        }
    }
}

/// The last word on a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEnd {
    /// The job.
    pub job: JobId,
    /// How it ended.
    pub exit: Exit,
    /// From its launch to the end of its first process.
    pub wall: Duration,
    /// The time for which its ranks, or the whole command, were frozen for other jobs.
    pub frozen: Duration,
    /// What it said of itself.
    pub description: Description,
    /// What was observed.
    pub totals: JobTotals,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ms: u64) -> Time {
        Time(Duration::from_millis(ms))
    }

    fn plan(lengths: &[u64]) -> Plan {
        let slot =
            |&ms| Slot { jobs: BTreeSet::new(), length: Duration::from_millis(ms), parking: false };
        Plan { epoch: at(1000), slots: lengths.iter().map(slot).collect(), expires: at(2000) }
    }

    #[test]
    fn slots_repeat_from_the_epoch() {
        let plan = plan(&[10, 0, 30]);
        let turn = |slot, began, ends| Some(Turn { slot, began: at(began), ends: at(ends) });
        assert_eq!(plan.turn_at(at(999)), None);
        assert_eq!(plan.turn_at(at(1000)), turn(0, 1000, 1010));
        assert_eq!(plan.turn_at(at(1010)), turn(2, 1010, 1040));
        assert_eq!(plan.turn_at(at(1089)), turn(0, 1080, 1090));
    }

    #[test]
    fn a_translated_plan_has_the_same_turns_on_a_younger_clock() {
        let moved = plan(&[10, 30]).translated(at(1515), at(115));
        let turn = moved.turn_at(at(115)).unwrap();
        assert_eq!((turn.began, turn.ends, moved.expires), (at(90), at(120), at(600)));
        assert_eq!(moved.turn_at(at(120)).unwrap().ends, at(130));
    }

    #[test]
    fn a_plan_with_no_time_in_it_has_no_turns() {
        assert_eq!(plan(&[]).turn_at(at(1500)), None);
        assert_eq!(plan(&[0, 0]).turn_at(at(1500)), None);
    }
}
