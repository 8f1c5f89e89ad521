//! A real Slurm of one node, in namespaces of its own, since its daemons listen on every address.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use super::daemon::Daemon;
use super::rig::BenchRig;
use crate::shell::{RunCommand, quote};

pub struct BenchSlurm<'rig> {
    rig: &'rig BenchRig,
    daemons: Daemon,
    search_path: OsString,
    settings: PathBuf,
}

impl<'rig> BenchSlurm<'rig> {
    /// `proctrack` is `pgid` or `cgroup`. The partitions `main` and `scavenge` overlap.
    pub fn start(rig: &'rig BenchRig, proctrack: &str) -> Result<Self> {
        fs::write(rig.path("slurm.sh"), include_str!("slurm.sh"))?;
        let inherited = env::var_os("PATH").unwrap_or_default();
        let search_path = env::join_paths(
            crate::test::fetch_slurm()?.into_iter().chain(env::split_paths(&inherited)),
        )?;
        let mut script =
            rig.shell(&format!("exec unshare --net --uts --mount bash slurm.sh {proctrack}"));
        let mut daemons = Daemon::start(script.env("PATH", &search_path), rig.path("slurm.log"))?;
        daemons.wait_for(|log| log.contains("ready").then_some(()))?;
        Ok(Self {
            rig,
            daemons,
            search_path,
            settings: rig.path(&format!("slurm-{proctrack}/slurm.conf")),
        })
    }

    /// A shell command that runs on the node.
    pub fn shell(&self, line: &str) -> Command {
        let enter =
            format!("exec nsenter --net --uts --mount --wd --target {}", self.daemons.pid());
        let mut shell = self.rig.shell(&format!("{enter} bash -c {}", quote(line)));
        shell.env("PATH", &self.search_path).env("SLURM_CONF", &self.settings);
        shell
    }

    /// Cancels every job, and waits until they have ended.
    pub fn clear(&self) -> Result<()> {
        self.shell(r#"scancel --user=root; while [ "$(squeue --noheader)" ]; do sleep 0.1; done"#)
            .read()
            .map(drop)
    }
}

impl Drop for BenchSlurm<'_> {
    fn drop(&mut self) {
        let _ = self.clear();
    }
}
