//! `lockstep pilot`: a private cluster inside one batch allocation.
//!
//! This file turns flags and a site into a `script`, which is run here or given to `sbatch`. The
//! script ends in a `session`, which finds the `allocation` and starts the `daemons`, one `node`
//! after another.

mod allocation;
mod daemons;
mod deadline;
mod directory;
pub mod node;
mod request;
mod sbatch;
mod script;
pub mod session;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_config::{ConfigChoice, FileSystem, JobManager, Lrms, SiteCatalog, SiteSettings};
use lockstep_text::units;
use serde_json::json;

use self::request::Request;
use crate::terminal::{print, say};

pub const EXAMPLES: &str = "\
Inside an allocation the pilot uses that, unless a flag asks for a new batch job. It exits with 75
if it had to stop before the work was done: run the same command again to go on.

Examples:
  lockstep pilot --site slurm --nodes 4 --time 2h farm ./align commands.txt out
  lockstep pilot farm ./align commands.txt out     # in a Slurm or PBS script
  lockstep pilot ./submit-many.sh                  # a script that calls `lockstep submit`";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    request: Request,
    /// Show what would be run or submitted, and do nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the submitted job as JSON, and not its id alone
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    mission: Mission,
}

/// What a pilot does once it has its nodes.
#[derive(clap::Args)]
struct Mission {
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

impl Mission {
    /// The arguments of `lockstep farm`, if that is the work.
    fn farm(&self) -> Option<&[String]> {
        match &self.work[..] {
            [program, farm, rest @ ..] if program == "lockstep" && farm == "farm" => Some(rest),
            [farm, rest @ ..] if farm == "farm" => Some(rest),
            _ => None,
        }
    }
}

pub fn run(args: Args, choice: &ConfigChoice) -> Result<ExitCode> {
    let settings = SiteCatalog::load(&choice.files)?.resolve(choice)?;
    let site = settings.site();
    let endpoint = settings.endpoints.job_manager_endpoint.clone().map(|url| url.target);
    let (lrms, remote) = match endpoint {
        Some(JobManager { lrms, remote }) => (lrms, remote),
        None => (settings.resource.lrms.unwrap_or(Lrms::Fork), None),
    };
    let wants_a_job = args.request.asks_for_anything() || remote.is_some();
    if !wants_a_job && (lrms == Lrms::Fork || allocation::is_present()) {
        return start_here(&args, &settings);
    }
    match lrms {
        Lrms::Slurm => submit(args, &settings, sbatch::Login(remote)),
        Lrms::Pbs => bail!(
            "site {site} runs PBS: put `lockstep pilot`, with no --nodes, --cores, --queue or \
             --account, in a script for qsub"
        ),
        Lrms::Fork => bail!("site {site} has no batch system to ask for nodes: try --site slurm"),
    }
}

fn own_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program")
}

fn start_here(args: &Args, settings: &SiteSettings) -> Result<ExitCode> {
    let program = script::word(own_program()?.display());
    let script = script::of(&program, &args.mission, settings, &[])?;
    if args.dry_run {
        print(&script)?;
        return Ok(ExitCode::SUCCESS);
    }
    Err(Command::new("bash").arg("-c").arg(script).exec()).context("cannot run bash")
}

fn submit(mut args: Args, settings: &SiteSettings, login: sbatch::Login) -> Result<ExitCode> {
    let options = args.request.options(args.mission.time, settings)?;
    // Slurm keeps the limit from here on, and may be told to raise it.
    args.mission.time = None;
    let files = settings.endpoints.filesystem_endpoint.clone().map(|url| url.target);
    if login.0.is_none() && !args.dry_run {
        directory::choose(args.mission.dir.as_deref(), "0", settings)?;
        check_farm(&args.mission, settings)?;
    }
    let program = match (settings.bootstrap.program.as_deref(), files) {
        (Some(program), _) => script::path(program)?,
        (None, Some(FileSystem::Sftp(_))) if args.dry_run => "COPY/lockstep".into(),
        (None, Some(FileSystem::Sftp(host))) => script::word(login.stage(&host, settings)?),
        (None, _) => script::word(own_program()?.display()),
    };
    let value = |name| Some((name, std::env::var(name).ok()?));
    let exports: Vec<_> =
        settings.bootstrap.export_to_cu.iter().map(|name| &**name).filter_map(value).collect();
    let script = script::of(&program, &args.mission, settings, &exports)?;
    if args.dry_run {
        print(&login.describe(&options, &script))?;
        return Ok(ExitCode::SUCCESS);
    }
    let job = login.submit(&options, &script)?;
    say(format_args!("submitted Slurm job {job}"));
    print(&match args.json {
        true => format!("{}\n", json!({"schema": 1, "job_id": job, "site": settings.site()})),
        false => format!("{job}\n"),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// A mistake should not have to wait in the queue to be found.
fn check_farm(mission: &Mission, settings: &SiteSettings) -> Result<()> {
    let Some(arguments) = mission.farm() else { return Ok(()) };
    let mut check = Command::new(own_program()?);
    let scratch = tempfile::tempdir()?;
    directory::write_configuration(scratch.path(), settings)?;
    check.envs(ConfigChoice::environment_for(scratch.path())).stdout(Stdio::null());
    let status = check.args(["farm", "--check"]).args(arguments).status()?;
    if !status.success() {
        ensure!(!settings.bootstrap_commands().is_empty(), "nothing was submitted");
        say(
            "submitting all the same, since the site's bootstrap commands may supply what is missing",
        );
    }
    Ok(())
}
