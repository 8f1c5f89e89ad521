//! Scripts written for MPIScheduler start one copy of it on each core, with `mpirun` or `srun`.
//!
//! Here each copy tells the first its host and CPUs, through the output directory, and leaves. The
//! first runs the farm on what they had.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::{Pid, getppid};

use crate::input::nodefile::Site;
use crate::output::directory::{Outdir, replace};
use crate::process::host::{Cpus, affinity, host_name};

const PATIENCE: Duration = Duration::from_secs(60);

/// Each launcher's variables for the rank and for the number of ranks.
const LAUNCHERS: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// This process's place among the copies.
pub struct Copy {
    pub rank: u32,
    pub size: u32,
}

impl Copy {
    /// `None` if no launcher started us. Slurm is believed only if it started `cores` copies.
    pub fn detect(cores: Option<u32>) -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse().ok();
        LAUNCHERS.iter().find_map(|&(rank, size)| {
            let copy = Self { rank: number(rank)?, size: number(size)? };
            // Slurm's variables also reach the descendants of a step's tasks.
            (rank != "SLURM_PROCID" || Some(copy.size) == cores).then_some(copy)
        })
    }

    /// Answers the first copy. The answer is withdrawn if it is not collected.
    pub fn answer(&self, outdir: &Outdir) -> Result<()> {
        let path = answer_path(outdir, self.rank);
        let whereabouts = (host_name(), affinity(Pid::this())?);
        replace(&path, |file| Ok(serde_json::to_writer(file, &whereabouts)?))?;
        if within_patience(|| (!path.exists()).then_some(())).is_none() {
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Collects the answers of all other copies.
    pub fn call(&self, outdir: &Outdir, cores: Option<u32>) -> Result<Vec<Site>> {
        if self.size == 1 {
            // The launcher has bound its only rank to one core, but is not bound itself.
            let cpus = affinity(getppid()).ok();
            return Ok(vec![Site { name: host_name(), slots: cores, cpus, is_here: true }]);
        }
        let cpus = Some(affinity(Pid::this())?);
        let mut sites = vec![Site { name: host_name(), slots: Some(1), cpus, is_here: true }];
        for rank in 1..self.size {
            let path = answer_path(outdir, rank);
            let read = || serde_json::from_slice(&fs::read(&path).ok()?).ok();
            let (name, cpus): (String, Cpus) = within_patience(read).with_context(|| {
                format!("rank {rank} did not answer: do all nodes see the output directory?")
            })?;
            fs::remove_file(path)?;
            if let Some(site) = sites.iter_mut().find(|site| site.name == name) {
                site.slots = site.slots.map(|slots| slots + 1);
                site.cpus.get_or_insert_default().extend(cpus);
            } else {
                sites.push(Site { name, slots: Some(1), cpus: Some(cpus), is_here: false });
            }
        }
        Ok(sites)
    }
}

fn answer_path(outdir: &Outdir, rank: u32) -> PathBuf {
    outdir.join(&format!(".rank{rank}"))
}

fn within_patience<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            None if Instant::now() < deadline => sleep(Duration::from_millis(20)),
            result => return result,
        }
    }
}
