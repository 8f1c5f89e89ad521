//! A Slurm site of two nodes with a collector, set up by the first steps of `docs/slurm.md`.
//!
//! There is no systemd here, so each unit that the steps enable is started by its `ExecStart`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::cluster::HEAD;
use crate::cmd;
use crate::command::Cmd;
use crate::hosts::TestHosts;
use crate::process::{Output, TestProcess};
use crate::product::Products;
use crate::rig::Rig;
use crate::slurm::Slurm;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// Stand-ins for the commands of the manual that need a real machine.
const STAND_INS: &str = r#"sudo() { "$@"; }; chown() { :; }; systemctl() { echo "$3" > "unit$HOST"; }
    scp() { cp -p "etc0/${2##*/}" "$3"; sed -i "s,/etc0/,/etc$HOST/," "etc$HOST"/*.json; }"#;

/// Slurm on the hosts `n0`, `n1` and `n2`. Mail goes to the file `mail`, and the epilog's errors to
/// `errors`.
pub struct TestSite<'rig> {
    rig: &'rig Rig,
    hosts: TestHosts<'rig>,
    /// The site's Slurm.
    pub slurm: Slurm<'rig>,
    ancestors: [Pid; 2],
    /// The collector, and then each node's agent.
    daemons: [Option<TestProcess<'rig>>; 3],
}

/// The blocks of the manual's first section: the head's steps, a node's, and lines for `slurm.conf`.
fn manual_steps() -> Result<[String; 3]> {
    let page = fs::read_to_string(format!("{REPOSITORY}/docs/slurm.md"))?;
    let blocks = page.split("```").skip(1).step_by(2).take(3);
    let texts = blocks.filter_map(|block| Some(block.split_once('\n')?.1.to_owned()));
    texts.collect::<Vec<_>>().try_into().ok().context("the manual has too few steps")
}

impl<'rig> TestSite<'rig> {
    /// Starts Slurm, and none of Lockstep's daemons.
    pub fn without_lockstep(rig: &'rig Rig) -> Result<Self> {
        Self::with_settings(rig, &[])
    }

    /// Starts Slurm, the collector and the agents, and waits until those have joined.
    pub fn start(rig: &'rig Rig) -> Result<Self> {
        Self::start_with(rig, "", &[])
    }

    /// The same, with more lines for `slurm.conf` and more flags for the agents.
    pub fn start_with(rig: &'rig Rig, more: &str, flags: &[&str]) -> Result<Self> {
        let ([head, node, settings], dir) = (manual_steps()?, rig.path("").display().to_string());
        let write_script = |name: &str, line: &str| {
            fs::write(rig.path(name), format!("#!/bin/sh\n{line}\n"))?;
            fs::set_permissions(rig.path(name), Permissions::from_mode(0o755))
        };
        write_script("mailer", &format!(r#"{{ echo "$@"; cat; }} >> {dir}mail"#))?;
        for script in ["mail", "epilog"] {
            let variables = format!(
                "LOCKSTEP={dir}bin/lockstep LOCKSTEP_MAIL={dir}mailer LOCKSTEP_EPILOG_SECONDS=120 \
                 LOCKSTEP_STATE_DIR={dir}state$(/bin/hostname | /usr/bin/cut -c2)"
            );
            let line =
                format!(r#"{variables} {REPOSITORY}/agent/slurm/{script}.sh "$@" 2>> {dir}errors"#);
            write_script(&format!("slurm-{script}.sh"), &line)?;
        }
        let settings = [settings.replace("/usr/share/lockstep/", &dir), more.into()];
        let mut site = Self::with_settings(rig, &settings)?;
        for (host, steps) in [&head, &node, &node].into_iter().enumerate() {
            let steps =
                steps.replace("/etc/lockstep", &format!("{dir}etc{host}")).replace("head", "n0");
            let script = format!("HOST={host}; {STAND_INS}\n{steps}");
            rig.run(&site.unconfigured(host, &cmd!["sh", "-ec", script])?)?.succeeded()?;
            site.start_daemon_with(host, if host == HEAD { &[] } else { flags })?;
        }
        site.wait_until_joined()?;
        Ok(site)
    }

    fn with_settings(rig: &'rig Rig, settings: &[String]) -> Result<Self> {
        let hosts = TestHosts::start(rig, 2, None)?;
        Products::public(rig)?;
        (0..3).try_for_each(|host| fs::create_dir(rig.path(format!("etc{host}"))))?;
        let (slurm, ancestors) = Slurm::start_on(rig, &hosts, settings)?;
        Ok(Self { rig, hosts, slurm, ancestors, daemons: Default::default() })
    }

    fn unconfigured(&self, host: usize, command: &Cmd) -> Result<Cmd> {
        let script = format!("PATH={}:$PATH", self.rig.path("bin").display());
        let command = (command.after(&script).env("OMPI_MCA_pml", "ob1"))
            .env("OMPI_MCA_btl", "self,tcp")
            .env("UCX_TLS", "posix,self");
        Slurm::with_settings(self.rig, self.hosts.on(host, &command))
    }

    /// Runs a command on a host as a user. In a job, each node's daemon is found in that node's
    /// `state` directory.
    pub fn run(&self, host: usize, uid: u32, command: &Cmd) -> Result<Output> {
        let user =
            cmd!["setpriv", "--clear-groups", format!("--reuid={uid}"), format!("--regid={uid}")];
        let command = user.running(command).env("HOME", self.rig.path("").display());
        self.rig.run(&self.unconfigured(host, &command)?)
    }

    /// Starts the collector (for `HEAD`) or a node's agent.
    pub fn start_daemon(&mut self, host: usize) -> Result<()> {
        self.start_daemon_with(host, &[])
    }

    /// The same, with more flags than its unit has.
    pub fn start_daemon_with(&mut self, host: usize, flags: &[&str]) -> Result<()> {
        let unit = self.rig.read(&format!("unit{host}"))?;
        let unit =
            fs::read_to_string(format!("{REPOSITORY}/xtask/dist/systemd/{}.service", unit.trim()))?;
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/"));
        let line = line.context("no ExecStart")?.replace("/var/lib/", &format!("state{host}/"));
        let mut daemon =
            cmd![].args(line.split(' ')).args(flags).env("LOCKSTEP_CONFIG", format!("etc{host}"));
        if host != HEAD {
            daemon = daemon.arg("--under").arg(self.ancestors[host - 1]);
        }
        self.daemons[host] = Some(self.rig.spawn(&self.unconfigured(host, &daemon)?)?);
        Ok(())
    }

    /// Starts an agent with the cluster's key on the head, as a login node has. Commands reach it
    /// with `--state-dir login`.
    pub fn start_login_agent(&self) -> Result<()> {
        let agent = cmd!["node-agent", "--state-dir", "login", "--under", self.hosts.holder(HEAD)];
        self.rig.spawn(&self.unconfigured(HEAD, &agent.env("LOCKSTEP_CONFIG", "etc0"))?).map(drop)
    }

    /// The collector or a node's agent.
    pub fn daemon(&self, host: usize) -> Result<&TestProcess<'rig>> {
        self.daemons[host].as_ref().context("it does not run")
    }

    /// Kills the collector or a node's agent.
    pub fn kill_daemon(&mut self, host: usize) -> Result<()> {
        let daemon = self.daemons[host].take().context("it does not run")?;
        daemon.signal(Signal::SIGKILL)?;
        daemon.wait().map(drop)
    }

    /// Waits until both nodes' agents are connected to the collector.
    pub fn wait_until_joined(&self) -> Result<()> {
        self.rig.eventually(|| {
            let nodes =
                self.run(HEAD, 0, &cmd!["lockstep", "nodes", "--json"])?.succeeded()?.stdout;
            ensure!(nodes.matches(r#""up""#).count() >= 2, "{nodes}");
            Ok(())
        })
    }
}
