//! Asks Slurm about its jobs and nodes, and reads the answers.

use std::io;
use std::process::Command;

use lockstep_model::Exit;
use serde::{Deserialize, Serialize};

/// The fields of `squeue --Format`, in the order in which [`SlurmJob::parse`] takes them.
const FIELDS: [&str; 17] = [
    "JobID",
    "UserID",
    "ArrayJobID",
    "ArrayTaskID",
    "HetJobID",
    "HetJobOffset",
    "RestartCnt",
    "State",
    "exit_code",
    "StartTime",
    "EndTime",
    "tres-alloc",
    "NodeList",
    "Partition",
    "Account",
    "Reason",
    "Name",
];
const LIVE_STATES: [&str; 4] = ["RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING"];
const COMPLETING: &str = "COMPLETING";
const FINAL_STATES: &str =
    "COMPLETED,CANCELLED,FAILED,TIMEOUT,NODE_FAIL,PREEMPTED,BOOT_FAIL,DEADLINE,OUT_OF_MEMORY";

/// One run of a job, of an array's task, or of a heterogeneous job's component.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmJob {
    /// The number that its cgroups and `SLURM_JOB_ID` have.
    pub id: u32,
    /// Its user.
    pub uid: u32,
    /// The array's id, and the task's index.
    pub array: Option<(u32, u32)>,
    /// The heterogeneous job's id, and the component's offset.
    pub component: Option<(u32, u32)>,
    /// How often it had been requeued before this run.
    pub restarts: u32,
    /// As `squeue` spells it. `None` if Slurm had forgotten the job.
    pub state: Option<String>,
    /// Whether it has reached its time limit, which its state does not say while it is completing.
    pub is_timed_out: bool,
    /// How its script ended, once it has.
    pub exit: Option<Exit>,
    /// In Unix time.
    pub started_at: u64,
    /// In Unix time, once it has ended.
    pub ended_at: Option<u64>,
    /// The allocated CPUs, which can be hardware threads.
    pub cpus: Option<u32>,
    /// The allocated cores, for whoever knows the nodes to fill in.
    pub cores: Option<u32>,
    /// The nodes, as in `cn[01-03]`.
    pub nodes: String,
    /// Its partition.
    pub partition: Option<String>,
    /// Its account.
    pub account: Option<String>,
    /// Its name.
    pub name: Option<String>,
}

impl SlurmJob {
    /// The id that `sacct` shows. A heterogeneous job has that of the whole.
    pub fn shown_id(&self) -> String {
        match self.array {
            Some((array, task)) => format!("{array}_{task}"),
            None => self.leader().to_string(),
        }
    }

    /// The id of the heterogeneous job's first component, or else the job's own.
    pub fn leader(&self) -> u32 {
        self.component.map_or(self.id, |(leader, _)| leader)
    }

    /// Whether epilogs still run. `squeue` then lists only their nodes, and not how the job ended.
    pub fn is_completing(&self) -> bool {
        self.state.as_deref() == Some(COMPLETING)
    }

    /// `None` for a job that never started.
    fn parse(fields: [&str; 17]) -> Option<Self> {
        let [id, uid, array, task, leader, offset, restarts, state, exit, rest @ ..] =
            fields.map(str::trim);
        let [start, end, resources, nodes, partition, account, reason, name] = rest;
        let pair = |first: &str, second: &str| Some((first.parse().ok()?, second.parse().ok()?));
        let text = |text: &str| Some(text.to_owned()).filter(|it| !it.is_empty() && it != "(null)");
        let has_ended = !LIVE_STATES.contains(&state);
        let job = Self {
            id: id.parse().ok()?,
            uid: uid.parse().ok()?,
            array: pair(array, task),
            component: pair(leader, offset).filter(|&(leader, _)| leader != 0),
            restarts: restarts.parse().unwrap_or(0),
            state: text(state),
            is_timed_out: reason == "TimeLimit",
            // A job that Slurm is ending has the code 0 until its script has gone.
            exit: parse_exit(exit)
                .filter(|&it| has_ended && (state, it) != (COMPLETING, Exit::Code(0))),
            started_at: start.parse().ok()?,
            ended_at: end.parse().ok().filter(|_| has_ended),
            cpus: resources.split(',').find_map(|it| it.strip_prefix("cpu=")?.parse().ok()),
            cores: None,
            nodes: text(nodes).unwrap_or_default(),
            partition: text(partition),
            account: text(account),
            name: text(name),
        };
        (!job.nodes.is_empty() || job.is_completing()).then_some(job)
    }
}

/// Reads `CODE:SIGNAL`, or the status of `wait` that older versions print.
fn parse_exit(text: &str) -> Option<Exit> {
    let (code, signal) = match text.split_once(':') {
        Some((code, signal)) => (code.parse().ok()?, signal.parse().ok()?),
        None => {
            text.parse::<u16>().ok().map(|status| ((status >> 8) as u8, status as u8 & 0x7f))?
        }
    };
    Some(if signal == 0 { Exit::Code(code) } else { Exit::Signal(signal) })
}

/// A question to `squeue` about the jobs that run, or have lately ended.
pub struct JobListing {
    /// Ends each field. It is random, so that no job's name can pose as further fields.
    separator: String,
}

impl Default for JobListing {
    fn default() -> Self {
        Self { separator: format!("|{:016x}|", lockstep_sys::random()) }
    }
}

impl JobListing {
    /// The command that lists all jobs, or else one with its tasks and components.
    pub fn command(&self, only: Option<u32>) -> Command {
        let format = FIELDS.map(|field| format!("{field}:0{}", self.separator)).join(",");
        let states = format!("--states={},{COMPLETING},{FINAL_STATES}", LIVE_STATES.join(","));
        let mut squeue = slurm_command("squeue");
        squeue.args(["--noheader", "--all", "--array", &states, "--Format", &format]);
        squeue.args(only.map(|id| format!("--jobs={id}"))).env("SLURM_TIME_FORMAT", "%s");
        squeue
    }

    /// Reads the output of [`command`](Self::command).
    pub fn parse(&self, output: &str) -> Vec<SlurmJob> {
        let fields: Vec<&str> = output.split(&self.separator).collect();
        fields.as_chunks().0.iter().copied().filter_map(SlurmJob::parse).collect()
    }
}

/// One of Slurm's commands, without the user's defaults for it, which could filter out what is asked for.
pub(crate) fn slurm_command(program: &str) -> Command {
    let (mut command, prefix) = (Command::new(program), format!("{}_", program.to_uppercase()));
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(prefix.as_bytes()) {
            command.env_remove(name);
        }
    }
    command
}

/// Asks `squeue` for a job's partition. The job's own variables could name any.
pub fn partition_of(job: u32) -> io::Result<String> {
    let listing = JobListing::default();
    let jobs = listing.parse(&answer_of(listing.command(Some(job)))?);
    let partition = jobs.into_iter().find(|it| it.id == job).and_then(|it| it.partition);
    partition.ok_or_else(|| io::Error::other("squeue does not list it"))
}

/// Asks `sinfo` for the names of all partitions.
pub fn partitions() -> io::Result<Vec<String>> {
    let mut sinfo = slurm_command("sinfo");
    sinfo.args(["--all", "--noheader", "--format=%R"]);
    Ok(answer_of(sinfo)?.lines().map(Into::into).collect())
}

pub(crate) fn answer_of(mut command: Command) -> io::Result<String> {
    let program = command.get_program().display().to_string();
    let failed = |cause: &str| io::Error::other(format!("{program} failed: {}", cause.trim()));
    let output = command.output().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => failed("it is not on the PATH"),
        _ => failed(&error.to_string()),
    })?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into()),
        false => Err(failed(&String::from_utf8_lossy(&output.stderr))),
    }
}

/// Asks `scontrol` whether Slurm keeps each step in a cgroup, and suspends it through the freezer.
pub fn tracks_by_cgroup() -> io::Result<bool> {
    Ok(setting("ProctrackType")?.is_some_and(|it| it == "proctrack/cgroup"))
}

/// Asks `scontrol` for a value in Slurm's configuration.
pub fn setting(name: &str) -> io::Result<Option<String>> {
    let mut scontrol = slurm_command("scontrol");
    scontrol.args(["show", "config"]);
    let value = |line: &str| {
        line.split_once('=').filter(|it| it.0.trim() == name).map(|it| it.1.trim().into())
    };
    Ok(answer_of(scontrol)?.lines().find_map(value))
}

/// The command that cancels one job. An array's last task has the number of the whole array.
pub fn cancel_command(job: &SlurmJob) -> Command {
    let mut scancel = slurm_command("scancel");
    scancel.arg(if job.array.is_some() { job.shown_id() } else { job.leader().to_string() });
    scancel
}

/// The command that writes a line into a job's output.
pub fn notify_command(job: &SlurmJob, text: &str) -> Command {
    let mut scontrol = slurm_command("scontrol");
    scontrol.args(["notify", &job.id.to_string(), text]);
    scontrol
}

/// The command whose output [`cpus_per_core`] reads.
pub fn node_shapes_command() -> Command {
    let mut sinfo = slurm_command("sinfo");
    sinfo.args(["--noheader", "--all", "--exact", "--format=%c %X %Y %N"]);
    sinfo
}

/// Lists of nodes, each with how many of Slurm's CPUs make a core there.
pub fn cpus_per_core(output: &str) -> impl Iterator<Item = (&str, u32)> {
    output.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        let mut number = || words.next()?.parse::<u32>().ok();
        let (cpus, cores) = (number()?, number()?.checked_mul(number()?)?);
        Some((words.next()?, cpus.checked_div(cores)?.max(1)))
    })
}

/// The command whose output [`slurm_user`] reads.
pub fn configuration_command() -> Command {
    let mut scontrol = slurm_command("scontrol");
    scontrol.args(["show", "config"]);
    scontrol
}

/// The user that runs `slurmctld`, and with it `MailProg`.
pub fn slurm_user(output: &str) -> Option<u32> {
    let line = output.lines().find(|line| line.split_whitespace().next() == Some("SlurmUser"))?;
    line.rsplit_once('(')?.1.trim_end().strip_suffix(')')?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(lines: &[&str]) -> Vec<SlurmJob> {
        let listing = JobListing::default();
        let line = |line: &&str| format!("{line};").replace(';', &listing.separator) + "\n";
        listing.parse(&String::from_iter(lines.iter().map(line)))
    }

    #[test]
    fn jobs_have_the_ids_that_sacct_shows() {
        let jobs = parse(&[
            "7;1000;7;N/A;N/A;N/A;0;RUNNING;0;100;9999;cpu=4,mem=2G,node=2;n[1-2];all;(null);None;a b",
            "9;1000;8;1;N/A;N/A;2;FAILED;768;100;160;cpu=1;n1;all;chem;None;x",
            "12;1000;12;N/A;11;1;0;TIMEOUT;0:15;100;160;cpu=1;n2;all;chem;None;x",
            "13;1000;13;N/A;N/A;N/A;0;CANCELLED;0;100;100;cpu=1;;all;chem;None;never ran",
        ]);
        assert!(jobs.iter().map(SlurmJob::shown_id).eq(["7", "8_1", "11"]));
        let ends =
            [(None, None), (Some(Exit::Code(3)), Some(160)), (Some(Exit::Signal(15)), Some(160))];
        assert!(jobs.iter().map(|job| (job.exit, job.ended_at)).eq(ends));
        assert_eq!((jobs[0].cpus, &jobs[0].account, jobs[1].restarts), (Some(4), &None, 2));
    }

    #[test]
    fn a_job_that_slurm_is_ending_has_not_succeeded() {
        let jobs = parse(&["7;1000;7;N/A;N/A;N/A;0;COMPLETING;0;1;2;cpu=1;n1;all;a;TimeLimit;x"]);
        assert_eq!((jobs[0].exit, jobs[0].is_timed_out), (None, true));
    }

    #[test]
    fn a_name_cannot_pose_as_another_job() {
        let name = "x|\n8|0|8|N/A|N/A|N/A|0|RUNNING|0|1|2|cpu=1|n1|all|a|y";
        let jobs =
            parse(&[&format!("7;1000;7;N/A;N/A;N/A;0;RUNNING;0;1;2;cpu=1;n1;all;a;None;{name}")]);
        assert!(jobs.iter().map(|job| job.name.as_deref()).eq([Some(name)]));
    }

    #[test]
    fn a_cpu_is_a_core_or_a_hardware_thread() {
        let shapes = cpus_per_core("128 2 32 a[1-9]\n64 2 32 b1\nN/A 0 0 c1\n");
        assert!(shapes.eq([("a[1-9]", 2), ("b1", 1)]));
        assert_eq!(slurm_user("SlurmdUser = root(0)\nSlurmUser   = slurm(64030)\n"), Some(64030));
    }
}
