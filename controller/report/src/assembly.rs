//! Assembles a job's report from what its nodes observed.
//!
//! There is a constructor for each kind of job, which says what is known of the job itself.
//! All of them end in [`assemble`].

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use lockstep_model::{
    Answer, Description, Exit, JobInfo, JobResult, JobSummary, JobTotals, LiveJob, NodeAnswers,
    NodeCoverage, Phase, QueryError, TimeSum,
};
use lockstep_text::figures::{list, plural};
use lockstep_text::terminal::fit;

use crate::command::JobCommand;
use crate::hang::JobDiagnosis;
use crate::report::JobReport;
use crate::slurm::SlurmDetails;

const STILL_RUNNING: &str = "it is still running";
const KNOWN_AS: &str = "known here as ";
const WORLDS_GUESSED: &str =
    "its launches used different nodes, so which ranks ran together is a guess";

/// What is known of a job before its nodes' totals are merged.
#[derive(Default)]
struct ReportInputs {
    id: u64,
    /// If there is none, the job is named after its program.
    name: Option<String>,
    exit: Option<Exit>,
    /// If there is none, the longest wall time of any rank is used.
    wall_s: Option<f64>,
    /// The number of ranks that the job asked for, in case no launcher gave its world's size.
    requested_ranks: Option<u32>,
    /// The cores that the job asked for, if it said how many.
    requested_cores: Option<u32>,
    notes: Vec<String>,
    has_silent_nodes: bool,
    /// The result of each node on which the job has ended.
    results: Vec<JobResult>,
    /// The totals of each node that has no result.
    live: Vec<JobTotals>,
    /// The host and process id of each rank that ran on when its agent stopped.
    cut_off: BTreeSet<(String, u32)>,
    slurm: Option<SlurmDetails>,
}

/// What a collector knows of one run of a Slurm job.
#[derive(Default)]
pub struct SlurmRun {
    /// Slurm's number for the job.
    pub id: u32,
    /// The job's name.
    pub name: Option<String>,
    /// How its script ended.
    pub exit: Option<Exit>,
    /// The time from its start to its end, or to now.
    pub wall_s: Option<f64>,
    /// Its allocated cores.
    pub cores: Option<u32>,
    /// The rest of what Slurm says.
    pub details: SlurmDetails,
    /// Whether the job or any of its parts still runs.
    pub is_running: bool,
    /// The totals of each launch on each node.
    pub parts: Vec<JobTotals>,
    /// The last totals of launches whose agents stopped.
    pub checkpoints: Vec<JobTotals>,
    /// The nodes that did not answer.
    pub silent_nodes: Vec<String>,
}

impl JobReport {
    /// The report of a job that `run` or `corun` ran on this machine.
    pub fn of_local_job(command: &JobCommand, result: JobResult) -> Self {
        Self::of_spread_job(command, result, Vec::new())
    }

    /// The same, with what was seen of its ranks on other nodes.
    pub fn of_spread_job(command: &JobCommand, result: JobResult, others: Vec<JobTotals>) -> Self {
        let inputs = ReportInputs {
            live: others,
            id: result.job.0,
            exit: result.exit,
            wall_s: Some(result.wall.as_secs_f64()),
            results: vec![result],
            ..ReportInputs::default()
        };
        assemble(command, inputs)
    }

    /// The report of a controller's job. `results` has the stored result of each node on which the
    /// job has ended. While the job runs, `answers` has the other nodes' totals so far.
    pub fn of_cluster_job(
        job: JobInfo,
        results: BTreeMap<String, JobResult>,
        answers: NodeAnswers,
    ) -> Self {
        let mut notes = Vec::from_iter(job.reason);
        let (mut live, mut silent_nodes) = (Vec::new(), 0);
        if job.state.is_final() {
            silent_nodes = job.nodes.len().saturating_sub(results.len());
            if silent_nodes > 0 {
                notes.push(format!("{silent_nodes} of its nodes reported nothing"));
            }
        } else {
            notes.push(STILL_RUNNING.into());
        }
        // A node can answer and then deliver its result. Its ranks must not count twice.
        for (node, answer) in answers.into_iter().filter(|(node, _)| !results.contains_key(node)) {
            if let Ok(Answer::Jobs(parts)) = answer {
                live.extend(parts.into_iter().filter(|part| !part.ended).map(|part| part.totals));
            } else {
                notes.push(format!(
                    "node {node} is missing: {}",
                    answer.err().unwrap_or(QueryError::NoAnswer)
                ));
                silent_nodes += 1;
            }
        }
        // Only the node that ran the command knows whether a signal caused the exit code. On the
        // other nodes the job ends by being killed.
        let exit = job.exit_code.map(|code| {
            let mut exits = results.values().filter_map(|result| result.exit);
            exits.find(|exit| exit.code() == code).unwrap_or(Exit::Code(code))
        });
        let command = job.detail.map(|detail| detail.command).unwrap_or_default();
        let inputs = ReportInputs {
            id: job.id.0,
            name: Some(job.name),
            exit,
            wall_s: job.elapsed_s,
            requested_ranks: job.needs.ranks,
            requested_cores: job
                .needs
                .ranks
                .map(|it| it.saturating_mul(job.needs.cores_per_task())),
            notes,
            has_silent_nodes: silent_nodes > 0,
            results: results.into_values().collect(),
            live,
            ..ReportInputs::default()
        };
        assemble(&JobCommand::Shell(command.into()), inputs)
    }

    /// The report of an external job that agents know as `name`, from each agent's part of it.
    pub fn of_external_job(name: &str, parts: Vec<LiveJob>) -> Self {
        let mut notes = vec![format!("{KNOWN_AS}{name}")];
        if parts.iter().any(|part| !part.ended) {
            notes.push(STILL_RUNNING.into());
        }
        let id = parts.iter().find_map(|part| part.job).map_or(0, |job| job.0);
        let live: Vec<JobTotals> = parts.into_iter().map(|part| part.totals).collect();
        let program = live.iter().find_map(|totals| totals.program.clone()).unwrap_or_default();
        let inputs = ReportInputs { id, notes, live, ..ReportInputs::default() };
        assemble(&JobCommand::Shell(program.into()), inputs)
    }

    /// The report of a Slurm job, from all its launches on all its nodes.
    pub fn of_slurm_job(mut run: SlurmRun) -> Self {
        let mut notes = Vec::from_iter(run.is_running.then(|| STILL_RUNNING.to_owned()));
        if !run.silent_nodes.is_empty() {
            notes.push(format!("{} did not answer", list("node", &run.silent_nodes)));
        }
        let unfinished = run
            .checkpoints
            .iter()
            .flat_map(|it| &it.ranks)
            .filter(|it| it.phase != Phase::Finished);
        let cut_off = unfinished.map(|rank| (rank.host.clone(), rank.pid)).collect();
        run.parts.append(&mut run.checkpoints);
        let program = main_program(&run.parts).unwrap_or_default();
        let inputs = ReportInputs {
            id: run.id.into(),
            name: run.name,
            exit: run.exit,
            wall_s: run.wall_s,
            requested_cores: run.cores,
            notes,
            has_silent_nodes: !run.silent_nodes.is_empty(),
            live: run.parts,
            cut_off,
            slurm: Some(run.details),
            ..ReportInputs::default()
        };
        let job = assemble(&JobCommand::Shell(program.into()), inputs);
        // Slurm gives a job's start and end in whole seconds, so a rank can seem to outlast it.
        Self { wall_s: job.wall_s.max(job.summary.wall_s), ..job }
    }

    /// One report from those that a job's nodes made of their own parts.
    pub fn of_parts(parts: Vec<Self>) -> Result<Self> {
        let mut seen = BTreeSet::new();
        for rank in parts.iter().flat_map(|part| &part.ranks) {
            let process = (&rank.host, rank.pid, rank.rank, rank.start_unix_s().map(f64::to_bits));
            ensure!(
                seen.insert(process),
                "rank {} on {} is in two of them",
                rank.rank,
                fit(&rank.host, 64)
            );
        }
        let jobs: BTreeSet<_> = parts.iter().filter_map(Self::batch_job).collect();
        ensure!(jobs.len() <= 1, "they are of the jobs {}", Vec::from_iter(jobs).join(" and "));
        let is_one_batch_job = parts.iter().all(|part| part.batch_job().is_some());
        let lacked_ranks = parts.iter().all(|part| part.summary.is_part);
        ensure!(
            is_one_batch_job || lacked_ranks,
            "one of them is a whole job; to compare two, use --compare"
        );

        let (count, id) = (parts.len(), parts.iter().find_map(|it| it.batch_job()?.parse().ok()));
        let overhead_s: f64 = parts
            .iter()
            .map(|it| it.summary.overhead.unwrap_or(0.0) * it.summary.time.running_s)
            .sum();
        let is_running =
            parts.iter().any(|it| it.note.as_ref().is_some_and(|it| it.contains(STILL_RUNNING)));
        let live: Vec<JobTotals> = parts.into_iter().map(Self::into_totals).collect();
        let command = JobCommand::Shell(main_program(&live).unwrap_or_default().into());
        let mut notes = vec![format!("merged from {}", plural(count, "part"))];
        notes.extend(is_running.then(|| STILL_RUNNING.into()));
        let mut job = assemble(
            &command,
            ReportInputs { id: id.unwrap_or(1), notes, live, ..ReportInputs::default() },
        );
        job.summary.overhead =
            job.summary.overhead.map(|_| (overhead_s / job.summary.time.running_s).min(1.0));
        Ok(job)
    }

    /// The batch job's number in a name such as `81.0`, by which an agent knew this launch.
    fn batch_job(&self) -> Option<&str> {
        let name = self.note.as_ref()?.strip_prefix(KNOWN_AS)?.split(';').next()?;
        Some(name.split_once('.')?.0)
    }

    fn into_totals(self) -> JobTotals {
        JobTotals {
            program: Some(self.name),
            route: self.probe,
            world_size: self.world_size,
            world_names: self.world_names,
            mpi_version: self.mpi_version,
            lending: self.summary.lending,
            ranks: self.ranks,
            unobserved: self.unobserved,
            ..JobTotals::default()
        }
    }

    /// The report of a command whose launches a collector has reported, or of one that had none.
    pub fn of_collected_run(
        command: &JobCommand,
        result: JobResult,
        collected: Option<Self>,
    ) -> Self {
        let own = Self::of_local_job(command, result);
        let Some(collected) = collected else { return own };
        let name =
            collected.ranks.first().and_then(|rank| rank.program.clone()).unwrap_or(own.name);
        let Self { id, command, exit_code, signal, wall_s, .. } = own;
        Self { id, name, command, exit_code, signal, wall_s, ..collected }
    }
}

/// The program whose ranks had the most time.
fn main_program(parts: &[JobTotals]) -> Option<String> {
    let mut times = BTreeMap::new();
    for part in parts {
        *times.entry(&part.program).or_insert(0.0) += TimeSum::of(&part.ranks).wall_s;
    }
    times.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?.0.clone()
}

fn assemble(command: &JobCommand, inputs: ReportInputs) -> JobReport {
    let (mut nodes, mut description, mut frozen_s) = (Vec::new(), Description::default(), 0.0);
    for result in inputs.results {
        description = description.or(result.description);
        frozen_s = result.frozen.as_secs_f64().max(frozen_s);
        nodes.push(result.totals);
    }
    nodes.extend(inputs.live);
    let (mut totals, mut coverage) = JobTotals::merge(nodes);
    totals.world_size = totals.world_size.or(inputs.requested_ranks);
    totals.allocated_cores = totals.allocated_cores.or(inputs.requested_cores);

    let mut notes = inputs.notes;
    if !inputs.cut_off.is_empty() {
        for rank in totals.ranks.iter_mut().filter(|rank| rank.gap_s.is_none()) {
            rank.partial |= inputs.cut_off.contains(&(rank.host.clone(), rank.pid));
        }
    }
    if coverage == NodeCoverage::Uncertain {
        notes.push(WORLDS_GUESSED.into());
    }
    if inputs.has_silent_nodes {
        coverage = NodeCoverage::Uncertain;
    }
    let summary = JobSummary::of(&totals, coverage);
    JobReport {
        hang: JobDiagnosis::of_stall(&totals),
        id: inputs.id,
        name: inputs.name.or(totals.program).unwrap_or_else(|| command.base_name()),
        command: command.to_string(),
        exit_code: inputs.exit.map(Exit::code),
        signal: match inputs.exit {
            Some(Exit::Signal(signal)) => Some(signal),
            Some(Exit::Code(_)) | None => None,
        },
        note: (!notes.is_empty()).then(|| notes.join("; ")),
        wall_s: inputs.wall_s.unwrap_or(summary.wall_s),
        // A node gives the job's frozen time only in its result, and loses it if its agent restarts.
        frozen_s: totals.ranks.iter().map(|rank| rank.frozen_s).fold(frozen_s, f64::max),
        interactive: description.is_interactive(),
        stop_with: description.stop().to_string(),
        probe: totals.route.filter(|_| !totals.ranks.is_empty()),
        mpi_version: totals.mpi_version,
        world_size: totals.world_size,
        world_names: totals.world_names,
        slurm: inputs.slurm,
        unobserved: totals.unobserved,
        ranks: totals.ranks,
        summary,
    }
}

#[cfg(test)]
mod tests {
    use lockstep_model::{Accuracy, JobState, RankTotals, WorldName};
    use serde_json::json;

    use super::*;
    use crate::samples::{rank, result};

    /// A job on the nodes `a` and `b`, whose launcher did not give the size of its world.
    fn job(state: JobState, exit_code: Option<u8>) -> JobInfo {
        let job = json!({
            "id": 7, "name": "ring", "uid": 1, "state": state, "priority": 0, "needs": {},
            "nodes": ["a", "b"], "submitted_at": 1.0, "elapsed_s": 5.0, "attempts": 1,
            "exit_code": exit_code,
        });
        serde_json::from_value(job).unwrap()
    }

    fn ended(node: &str, number: u32, exit: Exit) -> (String, JobResult) {
        let mut result = result(vec![rank(number, 1.0)]);
        (result.exit, result.totals.world_size) = (Some(exit), None);
        (node.into(), result)
    }

    fn running(node: &str, number: u32) -> (String, Result<Answer, QueryError>) {
        let totals = ended(node, number, Exit::Code(0)).1.totals;
        let part =
            LiveJob { local: String::new(), job: None, part: None, uid: 1, ended: false, totals };
        (node.into(), Ok(Answer::Jobs(vec![part])))
    }

    /// One of two ranks on its own node, which has been in MPI for this long.
    fn part(name: &str, number: u32, mpi_s: f64) -> LiveJob {
        let rank = RankTotals { host: format!("n{number}"), pid: 9, ..rank(number, mpi_s) };
        let mut totals = result(vec![rank]).totals;
        totals.world_size = Some(2);
        totals.world_names =
            vec![WorldName { key: Some("a".into()), size: Some(2), ..Default::default() }];
        LiveJob { local: name.into(), job: None, part: None, uid: 1, ended: true, totals }
    }

    fn merged(parts: [LiveJob; 2]) -> Result<JobReport, String> {
        let report = |part: LiveJob| JobReport::of_external_job(&part.local.clone(), vec![part]);
        JobReport::of_parts(parts.map(report).into()).map_err(|error| error.to_string())
    }

    #[test]
    fn parts_are_judged_only_once_they_are_merged() {
        let alone = JobReport::of_external_job("7.0", vec![part("7.0", 1, 3.0)]);
        assert_eq!((alone.summary.efficiency, alone.main_cause()), (None, None));
        let whole = merged([part("7.batch", 0, 0.0), part("7.0", 1, 3.0)]).unwrap();
        assert_eq!(whole.summary.efficiency.unwrap().load_balance, 0.625);
        assert_eq!((whole.id, whole.main_cause()), (7, Some("Load imbalance")));
    }

    #[test]
    fn parts_that_do_not_belong_together_are_refused() {
        let refusal = |second| merged([part("7.0", 0, 0.0), second]).unwrap_err();
        assert_eq!(refusal(part("7.0", 0, 0.0)), "rank 0 on n0 is in two of them");
        assert_eq!(refusal(part("8.0", 1, 0.0)), "they are of the jobs 7 and 8");
    }

    #[test]
    fn a_rank_that_outlived_its_last_agent_is_partial() {
        let [parts, checkpoints] = [0, 1].map(|number| vec![part("7.0", number, 1.0).totals]);
        let job = JobReport::of_slurm_job(SlurmRun { parts, checkpoints, ..SlurmRun::default() });
        assert!(job.ranks.iter().map(|rank| rank.partial).eq([false, true]));
    }

    #[test]
    fn a_slurm_job_lasts_at_least_as_long_as_its_ranks() {
        let wall_s = |by_slurm| {
            let mut totals = part("7.0", 0, 1.0).totals;
            totals.ranks[0].wall_s = 6.45;
            let run =
                SlurmRun { wall_s: Some(by_slurm), parts: vec![totals], ..SlurmRun::default() };
            JobReport::of_slurm_job(run).wall_s
        };
        assert_eq!([6.0, 7.0].map(wall_s), [6.45, 7.0]);
    }

    #[test]
    fn the_killing_of_other_nodes_parts_is_not_the_jobs_end() {
        let results = [ended("a", 0, Exit::Signal(9)), ended("b", 1, Exit::Code(0))].into();
        let report = JobReport::of_cluster_job(job(JobState::Completed, Some(0)), results, vec![]);
        assert_eq!((report.exit_code, report.signal, report.note), (Some(0), None, None));
        assert_eq!((report.summary.ranks, report.summary.accuracy), (2, Accuracy::Exact));
    }

    #[test]
    fn a_node_that_reported_nothing_makes_counts_lower_bounds() {
        let results = [ended("a", 0, Exit::Code(1))].into();
        let report = JobReport::of_cluster_job(job(JobState::Failed, Some(1)), results, vec![]);
        assert_eq!(report.note.unwrap(), "1 of its nodes reported nothing");
        assert_eq!(report.summary.functions[0].calls.count.accuracy, Accuracy::Incomplete);
    }

    #[test]
    fn a_node_that_answered_and_then_ended_counts_once() {
        let results = [ended("a", 0, Exit::Code(0))].into();
        let answers = vec![running("a", 0), running("b", 1)];
        let report = JobReport::of_cluster_job(job(JobState::Running, None), results, answers);
        assert_eq!((report.summary.ranks, report.note.unwrap()), (2, STILL_RUNNING.into()));
    }
}
