//! Decides whether a pilot starts here or as a new Slurm job, and writes its script.

use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};
use lockstep_config::{ConfigChoice, FileSystem, JobManager, Lrms, SiteSettings};
use lockstep_text::terminal::say;

use super::own_program::own_program;
use super::request::BatchRequest;
use super::sbatch::LoginNode;
use super::spec::PilotSpec;
use super::{allocation, directory, script};

/// How to start a pilot.
pub enum PilotStart {
    /// Run this bash script, on this machine or in the allocation that we are in.
    Here { script: String },
    /// Give this script to `sbatch`.
    Submit { login: LoginNode, options: Vec<String>, script: String },
}

impl PilotStart {
    /// Unless `is_dry_run`, this also checks the work, and copies Lockstep to a remote site.
    pub fn prepare(
        request: &BatchRequest,
        spec: PilotSpec,
        settings: &SiteSettings,
        is_dry_run: bool,
    ) -> Result<Self> {
        let site = settings.site();
        let endpoint = settings.endpoints.job_manager_endpoint.clone().map(|url| url.target);
        let (lrms, remote) = match endpoint {
            Some(JobManager { lrms, remote }) => (lrms, remote),
            None => (settings.resource.lrms.unwrap_or(Lrms::Fork), None),
        };
        let wants_a_job = request.asks_for_anything() || remote.is_some();
        if !wants_a_job && (lrms == Lrms::Fork || allocation::is_present()) {
            let program = script::word(own_program()?.display());
            return Ok(Self::Here { script: script::of(&program, &spec, settings, &[])? });
        }
        match lrms {
            Lrms::Slurm => Self::for_sbatch(request, spec, settings, LoginNode(remote), is_dry_run),
            Lrms::Pbs => bail!(
                "site {site} runs PBS: put `lockstep pilot`, with no --nodes, --cores, --queue or \
             --account, in a script for qsub"
            ),
            Lrms::Fork => {
                bail!("site {site} has no batch system to ask for nodes: try --site slurm")
            }
        }
    }

    fn for_sbatch(
        request: &BatchRequest,
        mut spec: PilotSpec,
        settings: &SiteSettings,
        login: LoginNode,
        is_dry_run: bool,
    ) -> Result<Self> {
        let options = request.options(spec.time, settings)?;
        // The script gets no limit of its own, so that it follows Slurm's if someone raises that.
        spec.time = None;
        let files = settings.endpoints.filesystem_endpoint.clone().map(|url| url.target);
        if login.0.is_none() && !is_dry_run {
            directory::choose(spec.dir.as_deref(), "0", settings)?;
            check_farm(&spec, settings)?;
        }
        let program = match (settings.bootstrap.program.as_deref(), files) {
            (Some(program), _) => script::path(program)?,
            (None, Some(FileSystem::Sftp(_))) if is_dry_run => "COPY/lockstep".into(),
            (None, Some(FileSystem::Sftp(host))) => script::word(login.stage(&host, settings)?),
            (None, _) => script::word(own_program()?.display()),
        };
        let value = |name| Some((name, std::env::var(name).ok()?));
        let exports: Vec<_> =
            settings.bootstrap.export_to_cu.iter().map(|name| &**name).filter_map(value).collect();
        let script = script::of(&program, &spec, settings, &exports)?;
        Ok(Self::Submit { login, options, script })
    }
}

/// Runs `lockstep farm --check` now, so that a mistake is not found only after the wait in the queue.
fn check_farm(spec: &PilotSpec, settings: &SiteSettings) -> Result<()> {
    let Some(arguments) = spec.farm() else { return Ok(()) };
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
