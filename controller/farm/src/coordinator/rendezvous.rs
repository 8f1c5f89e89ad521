//! The rendezvous of the copies of a farm that `mpirun` or `srun` has started.
//!
//! Scripts written for MPIScheduler start one copy on each core. Every copy but the first writes
//! its host name and CPUs to a file in the output directory, and exits. The first copy collects the
//! files and runs the farm on all those CPUs.

use std::fs;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_launcher::RankIdentity;
use lockstep_sys::{affinity, host_name};

use crate::input::nodefile::FarmNode;
use crate::output::directory::{Outdir, replace};
use crate::process::cpus::CpuIds;

/// How long one copy waits for another.
const TIMEOUT: Duration = Duration::from_secs(60);

/// This process's rank among the copies, and their number.
pub struct LaunchedCopy {
    pub rank: u32,
    pub size: u32,
}

impl LaunchedCopy {
    /// `None` if no launcher started this process. A batch system's variables also reach the
    /// descendants of a step's tasks, so they count only if the step has exactly `cores` tasks.
    pub fn detect(cores: Option<u32>) -> Option<Self> {
        RankIdentity::candidates(|name| std::env::var(name).ok()).find_map(|identity| {
            let copy = Self { rank: identity.rank, size: identity.world_size? };
            (!identity.source.is_from_batch_system || Some(copy.size) == cores).then_some(copy)
        })
    }

    /// Tells the first copy this copy's host and CPUs. The file is removed again if the first copy
    /// does not collect it in time.
    pub fn announce(&self, outdir: &Outdir) -> Result<()> {
        let path = announcement_path(outdir, self.rank);
        let host_and_cpus = (host_name(), affinity::get(0)?);
        replace(&path, |file| Ok(serde_json::to_writer(file, &host_and_cpus)?))?;
        if poll_until_timeout(|| (!path.exists()).then_some(())).is_none() {
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Collects the hosts and CPUs of all other copies, and returns them as the farm's nodes.
    pub fn collect(&self, outdir: &Outdir, cores: Option<u32>) -> Result<Vec<FarmNode>> {
        if self.size == 1 {
            // The launcher has bound its only rank to one core, so use the launcher's own CPUs.
            let cpus = affinity::get(parent_id()).ok();
            return Ok(vec![FarmNode { name: host_name(), slots: cores, cpus, is_here: true }]);
        }
        let cpus = Some(affinity::get(0)?);
        let mut nodes = vec![FarmNode { name: host_name(), slots: Some(1), cpus, is_here: true }];
        for rank in 1..self.size {
            let path = announcement_path(outdir, rank);
            let read = || serde_json::from_slice(&fs::read(&path).ok()?).ok();
            let (name, cpus): (String, CpuIds) = poll_until_timeout(read).with_context(|| {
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
