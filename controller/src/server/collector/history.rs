//! Ranks the jobs that have ended by the core time that they wasted.

use std::collections::HashMap;

use anyhow::Result;
use lockstep_model::{Grouping, History, HistoryRequest, HistoryRow};
use lockstep_sys::users::user_name;
use rusqlite::Row;
use rusqlite::types::ValueRef;

use super::store::CollectorStore;

const MAX_ROWS: usize = 100_000;
/// The key of the jobs that have no account.
const NO_ACCOUNT: &str = "(none)";
/// What [`WasteSum::add`] reads.
const FIGURES: &str = "core_s, useful_s, wasted_s, hung_s, lent_s, borrowed_s, lendable_s, slowed_s, \
    alone_s, slowed_error_s * slowed_error_s, is_whole, cause";
/// How many of those are summed. They come first. Jobs err independently, so the squares of their
/// errors add up.
const TIMES: usize = 10;

#[derive(Default)]
struct WasteSum {
    jobs: u64,
    incomplete_jobs: u64,
    /// In the order of [`FIGURES`].
    seconds: [f64; TIMES],
    /// The wasted seconds by the jobs' main problems, of which there are few.
    causes: Vec<(String, f64)>,
}

struct JobFigures<'a> {
    seconds: [f64; TIMES],
    is_whole: bool,
    cause: Option<&'a str>,
}

impl<'a> JobFigures<'a> {
    fn of(row: &'a Row) -> Result<Self> {
        let mut seconds = [0.0; TIMES];
        for (column, seconds) in seconds.iter_mut().enumerate() {
            *seconds = row.get(column)?;
        }
        Ok(Self {
            seconds,
            is_whole: row.get(TIMES)?,
            cause: row.get_ref(TIMES + 1)?.as_str_or_null()?,
        })
    }
}

impl WasteSum {
    fn add(&mut self, job: &JobFigures) {
        self.jobs += 1;
        self.incomplete_jobs += u64::from(!job.is_whole);
        self.seconds = std::array::from_fn(|nth| self.seconds[nth] + job.seconds[nth]);
        let Some(cause) = job.cause else { return };
        match self.causes.iter_mut().find(|(known, _)| known == cause) {
            Some((_, wasted_s)) => *wasted_s += job.seconds[2],
            None => self.causes.push((cause.into(), job.seconds[2])),
        }
    }

    fn into_row(self, key: String) -> HistoryRow {
        let [core_s, useful_s, wasted_s, hung_s, lent_s, borrowed_s, lendable_s, ..] = self.seconds;
        let [.., slowed_s, alone_s, squared_error] = self.seconds;
        let ends = [-1.0, 1.0].map(|sign: f64| (slowed_s + sign * squared_error.sqrt()) / alone_s);
        HistoryRow {
            key,
            jobs: self.jobs,
            incomplete_jobs: self.incomplete_jobs,
            core_hours: core_s / 3600.0,
            useful: if core_s > 0.0 { useful_s / core_s } else { 0.0 },
            wasted_core_hours: wasted_s / 3600.0,
            hung_core_hours: hung_s / 3600.0,
            lent_core_hours: lent_s / 3600.0,
            borrowed_core_hours: borrowed_s / 3600.0,
            lendable_core_hours: lendable_s / 3600.0,
            slowdown: (alone_s > 0.0).then(|| slowed_s / alone_s),
            slowdown_range: (alone_s > 0.0).then_some(ends),
            main_cause: self.causes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0),
            ..HistoryRow::default()
        }
    }
}

/// The jobs of `only_user`, or else all. The sums are made here, since SQLite would sort first.
pub(super) fn rank(
    store: &CollectorStore,
    only_user: Option<u32>,
    wanted: HistoryRequest,
) -> Result<History> {
    let (reader, HistoryRequest { since, by, limit }) = (store.reader()?.0, wanted);
    let column = match by {
        Grouping::Job => "rowid",
        Grouping::User => "uid",
        Grouping::Account => "account",
        Grouping::Program => "program",
    };
    // The `+` keeps SQLite from the index of ends, by which most of the table takes far longer to read.
    let whose = only_user.map(|uid| format!("uid = {uid} AND")).unwrap_or_default();
    let mut select = reader.prepare(&format!(
        "SELECT {FIGURES}, {column} FROM summaries WHERE {whose} +ended_at >= ?"
    ))?;
    let (mut total, mut groups, mut jobs) =
        (WasteSum::default(), HashMap::<Vec<u8>, WasteSum>::new(), Vec::new());
    let mut rows = select.query([since])?;
    while let Some(row) = rows.next()? {
        let job = JobFigures::of(row)?;
        total.add(&job);
        let key: &[u8] = match row.get_ref(TIMES + 2)? {
            ValueRef::Integer(rowid) if by == Grouping::Job => {
                jobs.push((job.seconds[2], rowid));
                continue;
            }
            ValueRef::Integer(uid) => &(uid as u32).to_ne_bytes(),
            ValueRef::Text(text) => text,
            _ => NO_ACCOUNT.as_bytes(),
        };
        match groups.get_mut(key) {
            Some(sum) => sum.add(&job),
            None => groups.entry(key.into()).or_default().add(&job),
        }
    }

    let (limit, count) = (limit.min(MAX_ROWS), groups.len() + jobs.len());
    let mut names = HashMap::new();
    let mut user = |uid: u32| names.entry(uid).or_insert_with(|| user_name(uid)).clone();
    let mut ranked = Vec::new();
    for (key, sum) in most_wasted(groups.into_iter().collect(), limit, |(_, sum)| sum.seconds[2]) {
        let uid = key.as_array().filter(|_| by == Grouping::User).map(|&it| u32::from_ne_bytes(it));
        ranked.push(
            sum.into_row(uid.map_or_else(|| String::from_utf8_lossy(&key).into(), &mut user)),
        );
    }
    let mut select = reader
        .prepare(&format!("SELECT {FIGURES}, name, uid, program FROM summaries WHERE rowid = ?"))?;
    for (_, rowid) in most_wasted(jobs, limit, |&(wasted_s, _)| wasted_s) {
        let mut rows = select.query([rowid])?;
        let (Some(row), mut sum) = (rows.next()?, WasteSum::default()) else { continue };
        sum.add(&JobFigures::of(row)?);
        ranked.push(HistoryRow {
            user: Some(user(row.get(TIMES + 3)?)),
            program: row.get(TIMES + 4)?,
            ..sum.into_row(row.get(TIMES + 2)?)
        });
    }
    Ok(History {
        by,
        omitted: count - ranked.len(),
        rows: ranked,
        total: total.into_row("all".into()),
    })
}

fn most_wasted<T>(mut rows: Vec<T>, limit: usize, wasted: fn(&T) -> f64) -> Vec<T> {
    let order = |a: &T, b: &T| wasted(b).total_cmp(&wasted(a));
    if limit < rows.len() {
        rows.select_nth_unstable_by(limit, order);
        rows.truncate(limit);
    }
    rows.sort_by(order);
    rows
}

#[cfg(test)]
mod tests {
    use lockstep_launcher::squeue::SlurmJob;

    use super::*;
    use crate::server::collector::store::RunSummary;
    use crate::server::collector::store::tests::store;

    /// Each row's key, jobs, wasted core-hours and cause, and then how many rows were left out.
    fn ranking(by: Grouping, only_user: Option<u32>, since: f64, limit: usize) -> String {
        let (store, _directory) = store();
        let jobs = [
            (1, 0, "a", 1.0, "I/O"),
            (2, 0, "b", 3.0, "Sleep"),
            (3, 900_001, "a", 2.5, "I/O"),
            (4, 0, "b", 1.0, "I/O"),
        ];
        for (id, uid, program, wasted_hours, cause) in jobs {
            let (wasted_s, program, cause) = (wasted_hours * 3600.0, program.into(), Some(cause));
            let sum = RunSummary {
                core_s: 2.0 * wasted_s,
                useful_s: wasted_s,
                wasted_s,
                is_whole: true,
                cause,
                program,
                ..RunSummary::default()
            };
            store
                .sum_up(&SlurmJob { id, uid, ..SlurmJob::default() }, id.into(), Some(&sum), &[])
                .unwrap();
        }
        let history = rank(&store, only_user, HistoryRequest { since, by, limit }).unwrap();
        assert_eq!(history.total.useful, 0.5);
        let show = |it: HistoryRow| {
            format!("{} {} {} {}, ", it.key, it.jobs, it.wasted_core_hours, it.main_cause.unwrap())
        };
        history.rows.into_iter().map(show).collect::<String>() + &history.omitted.to_string()
    }

    #[test]
    fn the_most_wasted_come_first_with_their_main_cause() {
        assert_eq!(ranking(Grouping::User, None, 0.0, 9), "root 3 5 Sleep, 900001 1 2.5 I/O, 0");
        assert_eq!(ranking(Grouping::Program, None, 0.0, 9), "b 2 4 Sleep, a 2 3.5 I/O, 0");
        assert_eq!(ranking(Grouping::Account, None, 0.0, 9), "(none) 4 7.5 I/O, 0");
        assert_eq!(ranking(Grouping::Job, None, 0.0, 2), "2 1 3 Sleep, 3 1 2.5 I/O, 2");
    }

    #[test]
    fn a_slowdown_within_its_error_is_shown_as_a_bound() {
        let shown = |bills: &[(f64, f64)]| {
            let (store, _directory) = store();
            for (id, &(slowed_s, slowed_error_s)) in (1..).zip(bills) {
                let sum = RunSummary {
                    slowed_s,
                    slowed_error_s,
                    alone_s: 100.0,
                    lent_s: 1.0,
                    ..Default::default()
                };
                store.sum_up(&SlurmJob { id, ..SlurmJob::default() }, 1, Some(&sum), &[]).unwrap();
            }
            let wanted = HistoryRequest { since: 0.0, by: Grouping::Job, limit: 9 };
            let text = lockstep_report::text::of_history(&rank(&store, None, wanted).unwrap());
            let (_, rest) = text.split_once("at a slowdown of ").unwrap();
            rest.split_inclusive('%').next().unwrap().to_owned()
        };
        assert_eq!(shown(&[(-35.0, 60.0)]), "≤60.0%");
        assert_eq!(shown(&[(1.0, 3.0), (1.0, 4.0)]), "≤3.5%");
        assert_eq!(shown(&[(3.0, 3.0), (3.0, 4.0)]), "~3.0%");
    }

    #[test]
    fn a_user_and_a_time_select_jobs() {
        assert_eq!(ranking(Grouping::Job, Some(900_001), 0.0, 9), "3 1 2.5 I/O, 0");
        assert_eq!(ranking(Grouping::User, Some(0), 3.0, 9), "root 1 1 I/O, 0");
    }
}
