//! Reading a report back: from a file, which anything may have edited, or from the controller.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lockstep_model::RankTotals;
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value, json};

use crate::report::{JobReport, Report, SCHEMA};

/// Enough for about 100,000 ranks.
const MAX_BYTES: u64 = 1 << 30;
/// Three centuries. Sums of such times stay finite.
const MAX_SECONDS: f64 = 1e10;

impl Report {
    /// Reads a JSON file, or for `-` standard input. Every error names it.
    pub fn read(path: &Path) -> Result<Self> {
        let text = lockstep_text::read(path, MAX_BYTES).map_err(|error| anyhow!(error.cause));
        let report = text.and_then(|text| Self::from_json(&text));
        report.with_context(|| format!("cannot read the report {}", path.display()))
    }

    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            schema: u32,
        }
        match text.trim_start().chars().next() {
            Some('{') => {}
            None => bail!("it is empty"),
            Some('<') => bail!("it is HTML, and only a .json report can be read back"),
            Some(_) => bail!("it is not a JSON report, which begins with {{"),
        }
        let explain = |error: serde_json::Error| match error.is_eof() {
            true => anyhow!("it is cut short at line {}", error.line()),
            false => error.into(),
        };
        let Version { schema } = serde_json::from_str(text).map_err(explain)?;
        ensure!(schema == SCHEMA, "it has schema {schema}, and this Lockstep reads {SCHEMA}");

        let mut report: Self = serde_json::from_str(text).map_err(explain)?;
        for (position, job) in (1..).zip(&mut report.jobs) {
            job.id = if job.id == 0 { position } else { job.id };
            job.ranks.sort_by_key(|rank| (rank.world, rank.rank));
            job.exact &= job.is_complete() && job.ranks.iter().all(|rank| rank.exact);
            check(job).with_context(|| format!("job {}", job.id))?;
            report.wall_s = report.wall_s.max(job.wall_s);
        }
        Ok(report)
    }
}

fn check(job: &JobReport) -> Result<()> {
    check_times(&[("wall_s", job.wall_s), ("frozen_s", job.frozen_s), ("parked_s", job.parked_s)])?;
    let factors = job.efficiency.iter().flat_map(|e| [e.parallel, e.load_balance, e.communication]);
    for fraction in factors.chain(job.overhead) {
        // A quotient of two sums can round to just above 1.
        ensure!((0.0..1.000_001).contains(&fraction), "{fraction} is not a fraction from 0 to 1");
    }
    Ok(())
}

fn check_times(times: &[(&str, f64)]) -> Result<()> {
    match times.iter().find(|(_, time)| !(0.0..=MAX_SECONDS).contains(time)) {
        Some((name, time)) => bail!("{name} is {time:?}, which is not a time"),
        None => Ok(()),
    }
}

pub fn yes() -> bool {
    true
}

pub fn ranks<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<RankTotals>, D::Error> {
    Ok(Vec::<Rank>::deserialize(from)?.into_iter().map(|Rank(rank)| rank).collect())
}

/// A rank that needs only the fields which the manual marks as required.
struct Rank(RankTotals);

impl<'de> Deserialize<'de> for Rank {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut fields = Map::deserialize(from)?;
        for (name, default) in [
            ("world", json!(0)),
            ("pid", json!(0)),
            ("overhead_s", json!(0)),
            ("exact", json!(true)),
            ("partial", json!(false)),
            ("finalized", json!(true)),
            ("histograms", json!({})),
        ] {
            fields.entry(name).or_insert(default);
        }
        let fail = |cause: &dyn std::fmt::Display| {
            de::Error::custom(format_args!("{cause}, in the rank that ends"))
        };
        let mut rank = RankTotals::deserialize(Value::Object(fields)).map_err(|e| fail(&e))?;
        rank.exact &= rank.calls.values().all(|call| call.exact);
        let mut times = vec![
            ("wall_s", rank.wall_s),
            ("mpi_s", rank.mpi_s),
            ("frozen_s", rank.frozen_s),
            ("parked_s", rank.parked_s),
        ];
        times.extend(rank.calls.values().map(|call| ("time_s", call.time_s)));
        times.extend(rank.call_sites.iter().map(|site| ("time_s", site.time_s)));
        times.extend(rank.runqueue_s.map(|time| ("runqueue_s", time)));
        check_times(&times).map_err(|error| fail(&error))?;
        Ok(Self(rank))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lockstep_sched::Policy;

    use super::*;
    use crate::SharingReport;
    use crate::samples::{account, job, rank, totals};

    const LEAST: &str = r#"{"schema": 1, "jobs": [{"name": "lmp", "exit_code": 0, "wall_s": 4.1,
        "probe": "ebpf", "overhead": 0.004,
        "efficiency": {"parallel": 0.81, "load_balance": 0.9, "communication": 0.9},
        "ranks": [{"rank": 0, "host": "n1", "wall_s": 3.8, "mpi_s": 0.7, "frozen_s": 0.0,
        "parked_s": 0.0,
        "calls": {"MPI_Send": {"count": 8130, "time_s": 0.4, "bytes": 96000, "exact": true}}}]}]}"#;

    fn read(text: &str) -> Result<Report> {
        Report::from_json(&lockstep_text::decode(text.as_bytes())?)
    }

    #[test]
    fn what_is_written_is_read_back() {
        let sharing = SharingReport::new(Policy::Adaptive, Duration::from_millis(100), None)
            .after(Some(&account()), Some(totals()));
        let jobs = vec![job("x", vec![rank(0, 1.0), rank(1, 2.0)], |_| {})];
        let written = json!(Report::new(sharing, Duration::from_secs(5), jobs));
        assert_eq!(json!(read(&written.to_string()).unwrap()), written);
    }

    #[test]
    fn the_required_fields_are_enough_however_the_file_was_saved() {
        let report = read(&format!("\u{feff}\r\n{}", LEAST.replace('\n', "\r\n\t"))).unwrap();
        let job = &report.jobs[0];
        assert!(job.id == 1 && job.exact && job.ranks[0].finalized);
        assert!(!read(&LEAST.replace("true", "false")).unwrap().jobs[0].exact);
    }

    #[test]
    fn an_error_names_its_cause() {
        for (text, cause) in [
            (" \n", "it is empty"),
            ("<!DOCTYPE html>", "it is HTML"),
            (&LEAST[..100], "cut short at line 2"),
            (r#"{"schema": 2, "jobs": 7}"#, "it has schema 2"),
            (r#"{"schema": 1}"#, "missing field `jobs`"),
            (&LEAST.replace("0.7", "-0.7"), "mpi_s is -0.7, which is not a time, in the rank"),
            (&LEAST.replace("\"host\"", "\"node\""), "`host`, in the rank that ends at line 6"),
            (&LEAST.replace("0.81", "81"), "job 1: 81 is not a fraction"),
            (&format!(r#"{{"schema": 1, "x": {}}}"#, "[".repeat(100_000)), "line 1"),
        ] {
            let error = format!("{:#}", read(text).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
        assert!(Report::read(Path::new("/dev/zero")).is_err());
    }
}
