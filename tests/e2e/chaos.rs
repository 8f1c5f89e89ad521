//! Whenever `corun` is killed or stopped, its jobs are thawed and finish correctly, and it leaves
//! nothing behind.

use std::collections::BTreeSet;
use std::thread::{scope, sleep};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{BpfObject, frozen_by, need_freezer};
use lockstep_tests::{Mpi, Products, Rig, Suite, TestJob};
use nix::sys::signal::Signal;

use crate::corun::FREEZERS;

const SEED: u64 = 0x10c6_57e9;
const ROUNDS: usize = 100;
const ROUNDS_AT_ONCE: usize = 10;
const MAX_FREEZE_S: f64 = 5.0;

pub fn register(suite: &mut Suite) {
    suite.test("corun_is_killed_or_stopped_100_times", killed_or_stopped);
}

#[derive(Debug)]
struct Fault {
    round: usize,
    freezer: &'static str,
    signal: Signal,
    /// Whether `delay` runs from the launch, rather than from when both jobs have their ranks.
    early: bool,
    delay: Duration,
}

struct FaultResult {
    hit_a_frozen_rank: bool,
    bpf_objects: BTreeSet<BpfObject>,
}

fn killed_or_stopped(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "heartbeat.c")?;
    let freezers: Vec<_> = FREEZERS.into_iter().filter(|name| need_freezer(name).is_ok()).collect();
    let mut random = fastrand::Rng::with_seed(SEED);
    let faults: Vec<_> = (0..ROUNDS)
        .map(|round| Fault {
            round,
            freezer: freezers[round % freezers.len()],
            signal: if random.bool() { Signal::SIGKILL } else { Signal::SIGSTOP },
            early: random.u8(..3) == 0,
            delay: Duration::from_micros(random.u64(..1_000_000)),
        })
        .collect();

    let mut hits = 0;
    for wave in faults.chunks(ROUNDS_AT_ONCE) {
        let results = scope(|threads| {
            let job = &job;
            let inject =
                |fault| move || inject(rig, job, fault).with_context(|| format!("{fault:?}"));
            let rounds: Vec<_> = wave.iter().map(|fault| threads.spawn(inject(fault))).collect();
            rounds
                .into_iter()
                .map(|round| round.join().expect("no panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        rig.ensure_nothing_left().with_context(|| format!("{wave:#?}"))?;
        for (fault, result) in wave.iter().zip(results) {
            ensure_jobs_ended_well(rig, &job, fault).with_context(|| format!("{fault:?}"))?;
            ensure_unloaded(rig, &result.bpf_objects)?;
            hits += usize::from(result.hit_a_frozen_rank);
        }
    }
    ensure!(hits >= ROUNDS / 4, "only {hits} faults came while a rank was frozen");
    Ok(())
}

fn job_names(fault: &Fault) -> [String; 2] {
    ["a", "b"].map(|letter| format!("round{}{letter}", fault.round))
}

fn inject(rig: &Rig, job: &TestJob, fault: &Fault) -> Result<FaultResult> {
    let names = job_names(fault);
    let jobs = names.each_ref().map(|name| job.named(name));
    let scripts = (names.iter().zip(&jobs))
        .map(|(name, job)| format!(">{name}.began; {}; echo $? >{name}.exit", job.command()));
    let flags = ["--policy", "gang", "--slice", "50ms", "--freezer", fault.freezer];
    let corun = rig.spawn(&Products::built()?.lockstep("corun").args(flags).args(scripts))?;

    if !fault.early {
        jobs.iter().try_for_each(|job| job.wait_until_paused().map(drop))?;
    }
    sleep(fault.delay);
    let bpf_objects = BpfObject::held_by(corun.pid());
    let mut ranks = jobs.iter().flat_map(TestJob::pids).flatten();
    let hit_a_frozen_rank = ranks.any(|pid| frozen_by(pid).is_some());
    corun.signal(fault.signal)?;

    jobs.iter().try_for_each(TestJob::release)?;
    for name in names.iter().filter(|name| rig.path(format!("{name}.began")).exists()) {
        rig.eventually(|| rig.read(&format!("{name}.exit"))).context("a job did not end")?;
    }
    if fault.signal == Signal::SIGSTOP {
        corun.signal(Signal::SIGCONT)?;
        corun.wait()?.succeeded()?;
    }
    Ok(FaultResult { hit_a_frozen_rank, bpf_objects })
}

fn ensure_jobs_ended_well(rig: &Rig, job: &TestJob, fault: &Fault) -> Result<()> {
    for name in job_names(fault) {
        if !rig.path(format!("{name}.began")).exists() {
            ensure!(fault.early && fault.signal == Signal::SIGKILL, "{name} never began");
            continue;
        }
        ensure!(rig.read(&format!("{name}.exit"))? == "0\n");
        for ledger in job.named(name).ledgers()? {
            ensure!(ledger.fact("longest_gap_s")? <= MAX_FREEZE_S);
        }
    }
    Ok(())
}

/// Waits until these BPF links and programs no longer exist in the kernel.
pub fn ensure_unloaded(rig: &Rig, objects: &BTreeSet<BpfObject>) -> Result<()> {
    rig.eventually(|| {
        for object in objects {
            ensure!(!object.exists()?, "{object:?} is left");
        }
        Ok(())
    })
}
