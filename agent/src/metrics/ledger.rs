//! Decides which series exist. Snapshots and the time go in; there is no clock and no I/O here.
//!
//! A counter never falls. At a limit, room goes first to the overview of every running job, then
//! to the rest of their series, and last to ended jobs, which stay for [`RETENTION`] at most.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use lockstep_model::{JobSummary, NodeCoverage};
use lockstep_observe::JobView;

use super::catalog;
use super::listing::Entry;
use super::readings::{self, Group};
use super::series::{Kind, Reading, Series, Value};

/// Long enough for any usual scrape interval to see a job's final figures.
const RETENTION: Duration = Duration::from_secs(5 * 60);
/// Prometheus's default interval. A job that gives way sooner after its end counts as dropped.
const SCRAPE_INTERVAL: Duration = Duration::from_secs(60);

/// The most series that jobs may have.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For all jobs.
    pub node: usize,
    /// For one user's jobs.
    pub user: usize,
}

pub struct Ledger {
    jobs: BTreeMap<String, Account>,
    limits: Limits,
    /// The series that are exported now.
    exported: usize,
    /// By [`Limit`].
    dropped: [usize; 2],
}

struct Account {
    entry: Entry,
    began_at: Instant,
    ended_at: Option<Instant>,
    /// The series that the job has now, in groups, the most important first.
    groups: Vec<Vec<Series>>,
    /// How many of the groups are exported.
    admitted: usize,
    /// Also of counters that are left out or no longer known, so that they return no lower.
    values: BTreeMap<Series, Value>,
    /// Remembered so that each counts as dropped only once.
    refused: BTreeSet<Series>,
}

impl Ledger {
    pub fn new(limits: Limits) -> Self {
        Self { jobs: BTreeMap::new(), limits, exported: 0, dropped: [0; 2] }
    }

    /// Takes in the jobs of a snapshot. `user_name` gives the label for a uid.
    pub fn record(&mut self, jobs: &[JobView], user_name: impl Fn(u32) -> String, now: Instant) {
        self.jobs.retain(|_, account| account.ended_for(now) <= RETENTION);
        for job in jobs {
            let summary = JobSummary::of(&job.totals, NodeCoverage::Local);
            let entry = || Entry::of(job, &summary);
            let account =
                self.jobs.entry(job.id.clone()).or_insert_with(|| Account::new(entry(), now));
            account.entry = entry();
            account.update(readings::of_job(&job.totals, &summary, &user_name(job.uid)));
        }
        // A job that is missing has ended as far as we can tell.
        let running: BTreeSet<&str> =
            jobs.iter().filter(|job| !job.ended).map(|job| &*job.id).collect();
        for (id, account) in &mut self.jobs {
            account.entry.ended = !running.contains(&**id);
            account.ended_at = account.entry.ended.then(|| account.ended_at.unwrap_or(now));
        }
        self.share_out(now);
        self.jobs.retain(|_, account| !account.groups.is_empty());
    }

    /// Decides how many of its groups each job exports.
    fn share_out(&mut self, now: Instant) {
        let mut quota = Quota { limits: self.limits, node: 0, users: BTreeMap::new() };
        let mut accounts: Vec<&mut Account> = self.jobs.values_mut().collect();
        // Running jobs by age, so that a newcomer displaces little. Then the latest to end.
        accounts.sort_by_key(|account| (account.ended_at.map(Reverse), account.began_at));
        for account in &mut accounts {
            account.admitted = 0;
            if !account.entry.ended {
                // A refusal comes again below, and is counted there.
                let _ = account.admit_up_to(1, &mut quota);
            }
        }
        for account in accounts {
            if let Err(limit) = account.admit_up_to(account.groups.len(), &mut quota)
                && account.ended_for(now) < SCRAPE_INTERVAL
            {
                self.dropped[limit as usize] += account.note_refusals();
            }
            if account.entry.ended {
                account.groups.truncate(account.admitted);
            }
        }
        self.exported = quota.node;
    }

    /// The jobs that are running or lately ended.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.jobs.values().map(|account| &account.entry)
    }

    /// Every series to export, with its job's id.
    pub fn job_series(&self) -> impl Iterator<Item = (&str, &Series, &Value)> {
        self.jobs.iter().flat_map(|(id, account)| {
            let admitted = account.groups[..account.admitted].iter().flatten();
            admitted.map(move |series| (&**id, series, &account.values[series]))
        })
    }

    /// The ledger's account of itself.
    pub fn readings(&self) -> [Reading; 4] {
        let dropped = |limit: Limit, name| {
            catalog::DROPPED_SERIES.at(&[("limit", name)], self.dropped[limit as usize])
        };
        [
            catalog::JOBS.at(&[], self.entries().filter(|entry| !entry.ended).count()),
            catalog::SERIES.at(&[], self.exported),
            dropped(Limit::Node, "node"),
            dropped(Limit::User, "user"),
        ]
    }
}

impl Account {
    fn new(entry: Entry, began_at: Instant) -> Self {
        let (groups, values, refused) = Default::default();
        Self { entry, began_at, ended_at: None, groups, admitted: 0, values, refused }
    }

    /// Zero while it runs.
    fn ended_for(&self, now: Instant) -> Duration {
        now.duration_since(self.ended_at.unwrap_or(now))
    }

    fn update(&mut self, groups: Vec<Group>) {
        let series_of = |group: &Group| group.iter().map(|(series, _)| series.clone()).collect();
        self.groups = groups.iter().map(series_of).collect();
        self.values.retain(|series, _| series.metric.kind != Kind::Gauge);
        for (series, value) in groups.into_iter().flatten() {
            match self.values.get_mut(&series) {
                Some(highest) => highest.raise_to(value),
                None => {
                    self.values.insert(series, value);
                }
            }
        }
    }

    /// Once a group is refused so are the lesser ones, or a job could have calls and no name.
    fn admit_up_to(&mut self, groups: usize, quota: &mut Quota) -> Result<(), Limit> {
        for group in &self.groups[self.admitted..groups] {
            quota.claim(self.entry.uid, cost(group.iter()))?;
            self.admitted += 1;
        }
        Ok(())
    }

    /// How many series are left out for the first time.
    fn note_refusals(&mut self) -> usize {
        let left_out = self.groups[self.admitted..].iter().flatten();
        cost(left_out.filter(|&series| self.refused.insert(series.clone())))
    }
}

fn cost<'a>(series: impl Iterator<Item = &'a Series>) -> usize {
    series.map(Series::cost).sum()
}

#[derive(Clone, Copy)]
enum Limit {
    Node,
    User,
}

/// The series in use.
struct Quota {
    limits: Limits,
    node: usize,
    users: BTreeMap<u32, usize>,
}

impl Quota {
    fn claim(&mut self, uid: u32, count: usize) -> Result<(), Limit> {
        let user = self.users.get(&uid).unwrap_or(&0) + count;
        if user > self.limits.user {
            return Err(Limit::User);
        }
        if self.node + count > self.limits.node {
            return Err(Limit::Node);
        }
        self.node += count;
        self.users.insert(uid, user);
        Ok(())
    }
}
