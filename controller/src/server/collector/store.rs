//! The collector's state on disk, in SQLite. `docs/collector.md` describes the tables.
//!
//! One connection writes. Each reader opens its own, and waits for nobody.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use lockstep_launcher::squeue::SlurmJob;
use lockstep_model::{JobTotals, PartName, SpooledPart};
use lockstep_place::CommProfile;
use lockstep_sys::clock::realtime_ns;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Transaction, params};

use super::nodes::locked;
use crate::server::store::migrations::{Migration, upgrade};
use crate::server::store::{Retention, keep_private};

const FILE: &str = "collector.db";
const LOCK_FILE: &str = "collector.lock";
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// The most rows of a table that one pruning removes, so that parts never wait long for the writer.
const PRUNE_BATCH: u32 = 2000;
/// A job that has had no MPI launch is forgotten this long after its end. An agent that was cut off
/// for longer gives a report without Slurm's details.
const PLAIN_JOB_S: f64 = 86_400.0;

/// Entry N takes the schema from version N to N + 1. A released entry must never change.
const MIGRATIONS: [Migration; 3] = [to_version_1, to_version_2, to_version_3];

fn to_version_1(transaction: &Transaction) -> Result<()> {
    Ok(transaction.execute_batch("
        CREATE TABLE jobs (
            id INTEGER NOT NULL, started_at INTEGER NOT NULL, uid INTEGER NOT NULL,
            family INTEGER NOT NULL, ended_at INTEGER, record TEXT NOT NULL,
            PRIMARY KEY (id, started_at, uid));
        CREATE INDEX jobs_by_family ON jobs (family);
        CREATE INDEX jobs_by_end ON jobs (ended_at);
        CREATE TABLE parts (
            id INTEGER PRIMARY KEY, job INTEGER NOT NULL, uid INTEGER NOT NULL, started_at REAL NOT NULL,
            run TEXT, node TEXT NOT NULL, ended INTEGER NOT NULL, received_at REAL NOT NULL,
            is_summed INTEGER NOT NULL);
        CREATE INDEX parts_by_job ON parts (job);
        CREATE INDEX parts_by_age ON parts (received_at);
        CREATE INDEX parts_by_run ON parts (run) WHERE run IS NOT NULL;
        CREATE INDEX parts_to_sum ON parts (job) WHERE NOT is_summed;
        CREATE TABLE totals (
            part INTEGER PRIMARY KEY REFERENCES parts ON DELETE CASCADE, totals TEXT NOT NULL);
        CREATE TABLE summaries (
            id INTEGER NOT NULL, started_at INTEGER NOT NULL, uid INTEGER NOT NULL,
            ended_at INTEGER NOT NULL, core_s REAL NOT NULL, useful_s REAL NOT NULL,
            wasted_s REAL NOT NULL, is_whole INTEGER NOT NULL, cause TEXT, account TEXT,
            program TEXT NOT NULL, name TEXT NOT NULL, hung_s REAL NOT NULL,
            lent_s REAL NOT NULL, borrowed_s REAL NOT NULL, lendable_s REAL NOT NULL,
            slowed_s REAL NOT NULL, alone_s REAL NOT NULL,
            UNIQUE (id, started_at, uid));
        CREATE INDEX summaries_by_end ON summaries (ended_at);
        CREATE INDEX summaries_by_user ON summaries (uid);")?)
}

fn to_version_2(transaction: &Transaction) -> Result<()> {
    Ok(transaction.execute_batch("
        CREATE TABLE profiles (
            uid INTEGER NOT NULL, program TEXT NOT NULL, ended_at INTEGER NOT NULL, job TEXT NOT NULL,
            profile TEXT NOT NULL, PRIMARY KEY (uid, program));")?)
}

fn to_version_3(transaction: &Transaction) -> Result<()> {
    let column = "ALTER TABLE summaries ADD COLUMN slowed_error_s REAL NOT NULL DEFAULT 0";
    Ok(transaction.execute_batch(column)?)
}

pub(super) fn unix_time() -> f64 {
    realtime_ns() as f64 / 1e9
}

/// A part without its figures.
#[derive(Clone, Debug)]
pub(super) struct StoredPart {
    pub name: PartName,
    pub node: String,
    /// False for the last checkpoint of an agent that stopped.
    pub ended: bool,
    pub received_at: f64,
}

/// A run's row in the history.
#[derive(Clone, Debug, Default)]
pub(super) struct RunSummary {
    pub core_s: f64,
    pub useful_s: f64,
    pub wasted_s: f64,
    pub hung_s: f64,
    pub lent_s: f64,
    pub borrowed_s: f64,
    pub lendable_s: f64,
    /// The core-seconds that lending cost the job, and those that it would have taken meanwhile.
    pub slowed_s: f64,
    pub alone_s: f64,
    /// The true cost is within this of `slowed_s`, 19 times in 20.
    pub slowed_error_s: f64,
    pub is_whole: bool,
    pub cause: Option<&'static str>,
    pub program: String,
    /// The name of its longest launch's program, with what that has shown of its traffic.
    pub profile: Option<(String, CommProfile)>,
}

pub(super) struct CollectorStore {
    path: PathBuf,
    writer: Mutex<Connection>,
    reports: Retention,
    history: Duration,
    /// Keeps a second collector out.
    _lock: File,
}

impl CollectorStore {
    pub fn open(directory: &Path, reports: Retention, history: Duration) -> Result<Self> {
        let path = directory.join(FILE);
        keep_private(&directory.join(LOCK_FILE))?;
        let lock = File::open(directory.join(LOCK_FILE))?;
        lock.try_lock().map_err(|_| anyhow!("another collector uses {}", directory.display()))?;
        let open = || {
            keep_private(&path)?;
            let mut writer = Connection::open(&path)?;
            writer.busy_timeout(BUSY_TIMEOUT)?;
            writer.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;",
            )?;
            upgrade(&mut writer, &MIGRATIONS).map(|()| Mutex::new(writer))
        };
        let writer = open().with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { path, writer, reports, history, _lock: lock })
    }

    pub fn reader(&self) -> Result<StoreReader> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&self.path, flags)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        Ok(StoreReader(connection))
    }

    /// Does `work` in one transaction, and returns once that is on disk.
    fn write(&self, work: impl FnOnce(&Transaction) -> Result<()>) -> Result<()> {
        let mut writer = locked(&self.writer);
        let transaction = writer.transaction()?;
        work(&transaction)?;
        Ok(transaction.commit()?)
    }

    /// A part that is already here stays as it is.
    pub fn add_part(
        &self,
        node: &str,
        SpooledPart { name, ended, totals }: &SpooledPart,
    ) -> Result<()> {
        self.write(|it| {
            let row = params![
                name.id,
                name.job,
                name.uid,
                name.started_at,
                name.run,
                node,
                ended,
                unix_time()
            ];
            if it.execute("INSERT OR IGNORE INTO parts VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0)", row)?
                > 0
            {
                it.execute("INSERT INTO totals VALUES (?, ?)", params![name.id, totals.as_str()])?;
            }
            Ok(())
        })
    }

    /// Takes in what Slurm lists. If all jobs were asked for, at a given time, the earlier runs that
    /// it lacks have ended.
    pub fn update_jobs(&self, listed: Vec<SlurmJob>, all_asked_at: Option<f64>) -> Result<()> {
        self.write(|it| {
            let mut missing = match all_asked_at {
                Some(asked_at) => {
                    records(it, "WHERE ended_at IS NULL AND started_at < ?", [asked_at - 1.0])?
                }
                None => Vec::new(),
            };
            let key = |job: &SlurmJob| (job.id, job.started_at, job.uid);
            let keys = HashSet::<_>::from_iter(listed.iter().map(key));
            missing.retain(|job| !keys.contains(&key(job)));
            for job in missing {
                // A job that waits to run again is not listed either.
                let state = Some("REQUEUED_OR_UNKNOWN".into());
                save(it, &SlurmJob { state, ended_at: Some(unix_time() as u64), ..job })?;
            }
            for mut job in listed {
                let known =
                    records(it, "WHERE (id, started_at, uid) = (?, ?, ?)", key(&job))?.pop();
                if let Some(known) = known.as_ref().filter(|_| job.is_completing()) {
                    (job.nodes, job.cores) = (known.nodes.clone(), known.cores.or(job.cores));
                }
                // Listings can overtake each other, and a run never starts again.
                let is_stale = |known: &SlurmJob| known.exit.is_some() && job.ended_at.is_none();
                if known.as_ref().is_none_or(|known| *known != job && !is_stale(known)) {
                    save(it, &job)?;
                    it.execute(
                        "UPDATE parts SET is_summed = 0 WHERE job = ? AND is_summed",
                        [job.id],
                    )?;
                }
            }
            Ok(())
        })
    }

    pub fn add_job(&self, job: &SlurmJob) -> Result<()> {
        self.write(|it| save(it, job))
    }

    /// Writes a run's row of the history, which holds `parts`. `None` only marks those.
    pub fn sum_up(
        &self,
        job: &SlurmJob,
        ended_at: u64,
        sum: Option<&RunSummary>,
        parts: &[u64],
    ) -> Result<()> {
        self.write(|it| {
            if let Some(sum) = sum {
                it.execute(
                    "INSERT OR REPLACE INTO summaries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    params![
                        job.id,
                        job.started_at,
                        job.uid,
                        ended_at,
                        sum.core_s,
                        sum.useful_s,
                        sum.wasted_s,
                        sum.is_whole,
                        sum.cause,
                        job.account,
                        sum.program,
                        job.shown_id(),
                        sum.hung_s, sum.lent_s, sum.borrowed_s, sum.lendable_s, sum.slowed_s, sum.alone_s,
                        sum.slowed_error_s
                    ],
                )?;
            }
            if let Some((program, profile)) = sum.and_then(|it| it.profile.as_ref()) {
                it.execute(
                    "REPLACE INTO profiles SELECT ?1, ?2, ?3, ?4, ?5 WHERE NOT EXISTS (
                        SELECT 1 FROM profiles WHERE (uid, program) = (?1, ?2) AND ended_at > ?3)",
                    params![job.uid, program, ended_at, job.shown_id(), profile.to_string()],
                )?;
            }
            let mut mark = it.prepare_cached("UPDATE parts SET is_summed = 1 WHERE id = ?")?;
            parts.iter().try_for_each(|id| Ok(mark.execute([id]).map(drop)?))
        })
    }

    /// Removes some of what has been kept for long enough. A job's parts go together, since a few of
    /// them would pass for a job that lacks ranks. Returns whether more may be due.
    pub fn prune(&self, now: f64) -> Result<bool> {
        let newest_to_go = self.reader()?.0.query_row(
            "SELECT ended_at FROM summaries ORDER BY ended_at DESC LIMIT 1 OFFSET ?",
            [self.reports.jobs],
            |row| row.get(0),
        );
        let reports_until =
            (now - self.reports.age.as_secs_f64()).max(newest_to_go.optional()?.unwrap_or(0.0));
        let mut removed = 0;
        self.write(|it| {
            removed += it.execute(
                "DELETE FROM parts WHERE job IN (
                    SELECT DISTINCT job FROM parts AS old WHERE received_at < ?1 AND NOT EXISTS (
                        SELECT 1 FROM parts WHERE job = old.job AND (received_at >= ?1 OR NOT is_summed))
                    LIMIT 100)",
                [reports_until],
            )?;
            removed += it.execute(
                "DELETE FROM jobs WHERE rowid IN (
                    SELECT rowid FROM jobs WHERE ended_at < ?1
                    AND NOT EXISTS (SELECT 1 FROM parts WHERE job IN (jobs.id, jobs.family)) LIMIT ?2)",
                (now - PLAIN_JOB_S, PRUNE_BATCH),
            )?;
            removed += it.execute(
                "DELETE FROM summaries WHERE rowid IN (SELECT rowid FROM summaries WHERE ended_at < ? LIMIT ?)",
                (now - self.history.as_secs_f64(), PRUNE_BATCH),
            )?;
            it.execute("DELETE FROM profiles WHERE ended_at < ?", [now - self.history.as_secs_f64()])?;
            Ok(())
        })?;
        Ok(removed > 0)
    }
}

fn save(transaction: &Transaction, job: &SlurmJob) -> Result<()> {
    let family = job.array.map_or(job.leader(), |(array, _)| array);
    let row =
        params![job.id, job.started_at, job.uid, family, job.ended_at, serde_json::to_string(job)?];
    transaction
        .prepare_cached("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)")?
        .execute(row)?;
    Ok(())
}

fn records(connection: &Connection, condition: &str, values: impl Params) -> Result<Vec<SlurmJob>> {
    let mut statement =
        connection.prepare_cached(&format!("SELECT record FROM jobs {condition}"))?;
    statement
        .query_and_then(values, |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?))?
        .collect()
}

pub(super) struct StoreReader(pub Connection);

impl StoreReader {
    /// Every run that this number can mean, with the other components of each.
    pub fn jobs_around(&self, number: u32) -> Result<Vec<SlurmJob>> {
        let of_components =
            "SELECT family FROM jobs WHERE id = ?1 AND record ->> 'component' IS NOT NULL";
        records(
            &self.0,
            &format!("WHERE id = ?1 OR family = ?1 OR family IN ({of_components})"),
            [number],
        )
    }

    /// The runs that have this very number.
    pub fn runs_of(&self, id: u32) -> Result<Vec<SlurmJob>> {
        records(&self.0, "WHERE id = ?", [id])
    }

    /// The id of a user's last job with this program that showed its traffic, and its profile.
    pub fn profile(&self, uid: u32, program: &str) -> Result<Option<(String, String)>> {
        let query = "SELECT job, profile FROM profiles WHERE (uid, program) = (?, ?)";
        Ok(self.0.query_row(query, (uid, program), |row| row.try_into()).optional()?)
    }

    pub fn parts_of(&self, job: u32) -> Result<Vec<StoredPart>> {
        self.parts("job = ?", [job])
    }

    pub fn parts_marked(&self, run: &str) -> Result<Vec<StoredPart>> {
        self.parts("run = ?", [run])
    }

    /// The parts that no row of the history holds yet.
    pub fn parts_to_sum(&self) -> Result<Vec<StoredPart>> {
        self.parts("NOT is_summed", [])
    }

    fn parts(&self, condition: &str, values: impl Params) -> Result<Vec<StoredPart>> {
        let columns = "id, job, uid, started_at, run, node, ended, received_at";
        let mut statement =
            self.0.prepare_cached(&format!("SELECT {columns} FROM parts WHERE {condition}"))?;
        let parts = statement.query_and_then(values, |row| {
            let (id, job, uid, started_at, run, node, ended, received_at) = row.try_into()?;
            Ok(StoredPart {
                name: PartName { id, job, uid, started_at, run },
                node,
                ended,
                received_at,
            })
        })?;
        parts.collect()
    }

    pub fn totals(&self, part: u64) -> Result<JobTotals> {
        let mut statement = self.0.prepare_cached("SELECT totals FROM totals WHERE part = ?")?;
        let mut rows = statement.query([part])?;
        let row = rows.next()?.context("it has just been removed")?;
        serde_json::from_str(row.get_ref(0)?.as_str()?).with_context(|| format!("part {part}"))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use lockstep_model::RawJson;
    use tempfile::TempDir;

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    pub fn store() -> (CollectorStore, TempDir) {
        let directory = tempfile::tempdir().unwrap();
        let reports = Retention { age: 30 * DAY, jobs: 100 };
        (CollectorStore::open(directory.path(), reports, 365 * DAY).unwrap(), directory)
    }

    fn part(id: u64) -> SpooledPart {
        let name = PartName { id, job: 7, uid: 1, started_at: unix_time(), run: None };
        SpooledPart { name, ended: true, totals: RawJson::of(&JobTotals::default()).unwrap() }
    }

    fn job(state: &str, nodes: &str) -> SlurmJob {
        SlurmJob {
            id: 7,
            uid: 1,
            started_at: 5,
            state: Some(state.into()),
            nodes: nodes.into(),
            ..SlurmJob::default()
        }
    }

    #[test]
    fn a_part_that_arrives_twice_counts_once() {
        let (store, _directory) = store();
        [1, 2, 1].iter().for_each(|&id| store.add_part("n1", &part(id)).unwrap());
        assert_eq!(store.reader().unwrap().parts_of(7).unwrap().len(), 2);
    }

    #[test]
    fn a_second_collector_is_kept_out() {
        let (store, directory) = store();
        let second = CollectorStore::open(directory.path(), store.reports, DAY);
        assert!(second.err().unwrap().to_string().starts_with("another collector uses"));
    }

    #[test]
    fn a_completing_job_keeps_its_nodes_and_one_that_vanishes_has_ended() {
        let (store, _directory) = store();
        let known = || store.reader().unwrap().runs_of(7).unwrap().remove(0);
        store.update_jobs(vec![job("RUNNING", "n[1-2]")], None).unwrap();
        store.update_jobs(vec![job("COMPLETING", "n2")], None).unwrap();
        store.update_jobs(Vec::new(), None).unwrap();
        assert_eq!((&*known().nodes, known().ended_at), ("n[1-2]", None));
        store.update_jobs(Vec::new(), Some(unix_time())).unwrap();
        assert!(known().ended_at.is_some());
    }

    #[test]
    fn reports_go_after_a_month_and_the_history_after_a_year() {
        let (store, _directory) = store();
        let (now, job) = (unix_time(), job("COMPLETED", "n1"));
        store.add_part("n1", &part(1)).unwrap();
        store.add_job(&SlurmJob { ended_at: Some(now as u64), ..job.clone() }).unwrap();
        store.sum_up(&job, now as u64, Some(&RunSummary::default()), &[1]).unwrap();
        let rows_after = |days: f64| {
            while store.prune(now + days * 86_400.0).unwrap() {}
            ["jobs", "totals", "summaries"].map(|table| {
                let count = format!("SELECT count(*) FROM {table}");
                store.reader().unwrap().0.query_row(&count, [], |row| row.get::<_, u32>(0)).unwrap()
            })
        };
        assert_eq!([29.0, 31.0, 366.0].map(rows_after), [[1, 1, 1], [0, 0, 1], [0, 0, 0]]);
    }
}
