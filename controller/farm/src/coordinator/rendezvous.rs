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

use crate::input::nodefile::FarmNode;
use crate::output::directory::{Outdir, replace};
use crate::process::host::{CpuList, affinity, host_name};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Each launcher's variables for the rank and for the number of ranks.
const LAUNCHERS: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// This process's place among the copies.
pub struct LaunchedCopy {
    pub rank: u32,
    pub size: u32,
}

impl LaunchedCopy {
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
    pub fn announce(&self, outdir: &Outdir) -> Result<()> {
        let path = announcement_path(outdir, self.rank);
        let host_and_cpus = (host_name(), affinity(Pid::this())?);
        replace(&path, |file| Ok(serde_json::to_writer(file, &host_and_cpus)?))?;
        if poll_until_timeout(|| (!path.exists()).then_some(())).is_none() {
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Collects the answers of all other copies.
    pub fn collect(&self, outdir: &Outdir, cores: Option<u32>) -> Result<Vec<FarmNode>> {
        if self.size == 1 {
            // The launcher has bound its only rank to one core, but is not bound itself.
            let cpus = affinity(getppid()).ok();
            return Ok(vec![FarmNode { name: host_name(), slots: cores, cpus, is_here: true }]);
        }
        let cpus = Some(affinity(Pid::this())?);
        let mut nodes = vec![FarmNode { name: host_name(), slots: Some(1), cpus, is_here: true }];
        for rank in 1..self.size {
            let path = announcement_path(outdir, rank);
            let read = || serde_json::from_slice(&fs::read(&path).ok()?).ok();
            let (name, cpus): (String, CpuList) = poll_until_timeout(read).with_context(|| {
                format!("rank {rank} did not answer: do all nodes see the output directory?")
            })?;
            fs::remove_file(path)?;
            if let Some(node) = nodes.iter_mut().find(|node| node.name == name) {
                node.slots = node.slots.map(|slots| slots + 1);
                node.cpus.get_or_insert_default().extend(cpus);
            } else {
                nodes.push(FarmNode { name, slots: Some(1), cpus: Some(cpus), is_here: false });
            }
        }
        Ok(nodes)
    }
}

fn announcement_path(outdir: &Outdir, rank: u32) -> PathBuf {
    outdir.join(&format!(".rank{rank}"))
}

fn poll_until_timeout<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt() {
            None if Instant::now() < deadline => sleep(Duration::from_millis(20)),
            result => return result,
        }
    }
}
