//! `lockstep pilot`, and the hidden commands that a pilot runs inside its allocation.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use clap::value_parser;
use lockstep_config::{ConfigChoice, ConfigDocument, SiteCatalog, SiteSettings};
use lockstep_launcher::BatchAllocation;
use lockstep_text::terminal::{print, say};
use lockstep_text::units;
use serde_json::json;

use super::json::JsonFlag;
use crate::pilot::node::{self, NodeOptions};
use crate::pilot::{BatchRequest, PilotSpec, PilotStart, session};

pub const EXAMPLES: &str = "\
Inside an allocation the pilot uses that, unless a flag asks for a new batch job. It exits with 75
if it had to stop before the work was done: run the same command again to go on.

Examples:
  lockstep pilot --site slurm --nodes 4 --time 2h farm ./align commands.txt out
  lockstep pilot farm ./align commands.txt out     # in a Slurm or PBS script
  lockstep pilot ./submit-many.sh                  # a script that calls `lockstep submit`";

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print the submitted job as JSON, and not its id alone")))]
pub struct Args {
    #[command(flatten)]
    batch: BatchFlags,
    /// Show what would be run or submitted, and do nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    work: WorkFlags,
}

/// The flags that ask for a new batch job.
#[derive(clap::Args)]
struct BatchFlags {
    /// Submit a job of this many nodes [default: 1]
    #[arg(short = 'N', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Submit a job of this many cores, on nodes that others may share
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cores: Option<u32>,
    /// Submit to this partition
    #[arg(short = 'p', long, alias = "partition", value_parser = NonEmptyStringValueParser::new())]
    queue: Option<String>,
    /// Charge this account
    #[arg(short = 'A', long, alias = "project", value_parser = NonEmptyStringValueParser::new())]
    account: Option<String>,
    /// One more option for sbatch, as in --sbatch=--mem=4G; may be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = option)]
    sbatch: Vec<String>,
}

/// `sbatch` would take any other word for the script.
fn option(text: &str) -> Result<String, &'static str> {
    text.starts_with('-').then(|| text.into()).ok_or("expected an option, such as --qos=debug")
}

/// What a pilot does once it has its nodes.
#[derive(clap::Args)]
struct WorkFlags {
    /// The time limit, such as 90m or 2h [default: the queue's or the allocation's]
    #[arg(long, value_name = "TIME", value_parser = units::time_limit)]
    time: Option<Duration>,
    /// Stop this long before the limit, or a quarter of the time if that is less
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::time_limit)]
    margin: Duration,
    /// End once there has been no job for this long [default: at once after WORK, else never]
    #[arg(long, value_name = "TIME", value_parser = units::time_limit)]
    idle: Option<Duration>,
    /// Keep the queue and logs here; the next pilot given it runs the jobs that still wait
    #[arg(long, value_name = "DIR")]
    dir: Option<String>,
    /// `farm` with its arguments, or a program that submits jobs
    #[arg(trailing_var_arg = true, value_name = "WORK")]
    work: Vec<String>,
}

impl From<WorkFlags> for PilotSpec {
    fn from(WorkFlags { time, margin, idle, dir, work }: WorkFlags) -> Self {
        Self { time, margin, idle, dir, work }
    }
}

pub fn run(args: Args, choice: &ConfigChoice) -> Result<ExitCode> {
    let settings = SiteCatalog::load(&choice.files)?.resolve(choice)?;
    let BatchFlags { nodes, cores, queue, account, sbatch } = args.batch;
    let request = BatchRequest { nodes, cores, queue, account, sbatch };
    match PilotStart::prepare(&request, args.work.into(), &settings, args.dry_run)? {
        PilotStart::Here { script } if args.dry_run => print(&script)?,
        PilotStart::Here { script } => {
            return Err(Command::new("bash").arg("-c").arg(script).exec())
                .context("cannot run bash");
        }
        PilotStart::Submit { login, options, script } if args.dry_run => {
            print(&login.describe(&options, &script))?;
        }
        PilotStart::Submit { login, options, script } => {
            let job = login.submit(&options, &script)?;
            say(format_args!("submitted Slurm job {job}"));
            let document = json!({"schema": 1, "job_id": job, "site": settings.site()});
            args.json.print(&document, || format!("{job}\n"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(clap::Args)]
pub struct SessionArgs {
    /// The text of a configuration file.
    #[arg(long)]
    document: Vec<String>,
    #[command(flatten)]
    work: WorkFlags,
}

impl SessionArgs {
    fn settings(&self) -> Result<SiteSettings> {
        let document = |text: &String| ConfigDocument {
            name: "the pilot's settings".into(),
            bytes: text.clone().into(),
        };
        let catalog = SiteCatalog::shipped().with(self.document.iter().map(document).collect())?;
        Ok(catalog.resolve(&ConfigChoice::default())?)
    }
}

pub fn run_session(args: SessionArgs) -> Result<ExitCode> {
    let settings = args.settings()?;
    session::run(&args.work.into(), &settings)
}

#[derive(clap::Args)]
pub struct NodeArgs {
    #[arg(long)]
    dir: PathBuf,
    #[arg(long)]
    controller: String,
    /// The node's name. One `srun` starts all nodes with the same words, so there Slurm gives it.
    #[arg(long)]
    name: Option<String>,
    #[arg(long)]
    cores: Option<usize>,
}

pub fn run_node(NodeArgs { dir, controller, name, cores }: NodeArgs) -> Result<ExitCode> {
    let (name, cores) = match BatchAllocation::current() {
        Some(BatchAllocation::Slurm(slurm)) => (name.or(slurm.own_node), cores.or(slurm.own_cpus)),
        _ => (name, cores),
    };
    let name = name.context("outside a Slurm step, --name is required")?;
    node::run(&NodeOptions { dir, controller, name, cores })
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, FromArgMatches};

    use super::*;
    use crate::pilot::SESSION_COMMAND;

    /// A batch script can wait in Slurm's queue while Lockstep is upgraded, so the arguments that
    /// the first release wrote must still parse. Do not update them.
    #[test]
    fn the_words_of_the_first_releases_script_are_understood() {
        let words = [
            "pilot-session",
            "--document",
            r#"{"default":"localhost","localhost":{"resource":{"description":"This machine, or the allocation that we are in","lrms":"fork"}}}"#,
            "--document",
            r#"{"config":{"default":"standard","standard":{}},"layout":{"default":"flat","flat":{"agent_0":{"shared":true}}},"tuning":{"default":"standard","standard":{}}}"#,
        ];
        let rest = "--time=3600s --margin=60s --idle=300s --dir=/data/p -- farm a b c".split(' ');
        let command = SessionArgs::augment_args(clap::Command::new(SESSION_COMMAND));
        let matches = command.try_get_matches_from(words.into_iter().chain(rest)).unwrap();
        let args = SessionArgs::from_arg_matches(&matches).unwrap();
        assert_eq!(
            (
                SESSION_COMMAND,
                args.settings().unwrap().variant(lockstep_config::VariantGroup::Layout)
            ),
            (words[0], Some("flat"))
        );
        let spec = PilotSpec::from(args.work);
        let PilotSpec { time, margin, idle, dir, .. } = &spec;
        let seconds = [*time, Some(*margin), *idle].map(|it| it.unwrap().as_secs());
        assert_eq!((seconds, dir.as_deref()), ([3600, 60, 300], Some("/data/p")));
        assert_eq!(spec.farm().unwrap(), ["a", "b", "c"]);
    }
}
