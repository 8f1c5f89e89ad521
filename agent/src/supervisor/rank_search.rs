//! Scans a job's processes until it has a rank, so that a report with no ranks can say why.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use lockstep_launcher::is_launcher_name;
use lockstep_model::Unobserved;
use lockstep_observe::{JOB_VARIABLE, MissingRanks};
use lockstep_sys::process::{Variables, family, stat_of};
use procfs::process::Stat;

/// The shortest and longest pause between scans. A failed launch can be over in 30 ms, and a script
/// can run for days.
const PAUSE_LIMITS: [Duration; 2] = [Duration::from_millis(2), Duration::from_secs(1)];
/// The pause is the job's age divided by this.
const AGE_PER_PAUSE: u32 = 50;
/// The pause is also at least this many times as long as the last scan took, to bound the cost.
const PAUSE_PER_SCAN: u32 = 10;

/// Launchers whose tasks are not their descendants, even when they run on this machine.
const BATCH_LAUNCHERS: [&str; 6] = ["srun", "aprun", "jsrun", "sbatch", "qsub", "bsub"];
const REMOTE_SHELLS: [&str; 5] = ["ssh", "rsh", "pbs_tmrsh", "blaunch", "qrsh"];

/// A search on a thread of its own. Dropping it stops the thread.
pub(crate) struct RankSearch {
    stop: Sender<()>,
    thread: JoinHandle<Vec<Unobserved>>,
}

impl RankSearch {
    /// `mark` is the job's value of [`JOB_VARIABLE`], and `shim` the PMPI library if the job must
    /// load it to be seen.
    pub(crate) fn start(leader: u32, mark: String, shim: Option<PathBuf>) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let search = move || {
            let (began, mut missing) = (Instant::now(), shim.map(MissingRanks::new));
            let mut remote = None;
            let started = stat_of(leader.cast_signed()).map_or(u64::MAX, |stat| stat.starttime);
            loop {
                let (scan_began, processes) = (Instant::now(), family(leader));
                remote = remote.or_else(|| remote_launch(&processes));
                if let Some(missing) = &mut missing {
                    for stat in &processes {
                        missing.note(stat.pid.cast_unsigned());
                    }
                }
                let pause =
                    (began.elapsed() / AGE_PER_PAUSE).clamp(PAUSE_LIMITS[0], PAUSE_LIMITS[1]);
                match stopped.recv_timeout(pause.max(scan_began.elapsed() * PAUSE_PER_SCAN)) {
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Vec::new(),
                    Ok(()) => {
                        let mut reasons: Vec<_> =
                            missing.iter().flat_map(MissingRanks::explain).chain(remote).collect();
                        if reasons.is_empty() {
                            reasons.extend(left_behind(&mark, started));
                        }
                        return reasons;
                    }
                }
            }
        };
        Ok(Self { stop, thread: thread::Builder::new().name("rank-search".into()).spawn(search)? })
    }

    /// Stops the search, and returns the processes that explain why no rank was seen.
    pub(crate) fn reasons(self) -> Vec<Unobserved> {
        // This fails only if the thread has panicked, which has been printed already.
        let _ = self.stop.send(());
        self.thread.join().unwrap_or_default()
    }
}

/// Finds a process that starts ranks where this agent cannot see them.
fn remote_launch(family: &[Stat]) -> Option<Unobserved> {
    let launchers_child =
        |stat: &Stat| family.iter().any(|it| it.pid == stat.ppid && is_launcher_name(&it.comm));
    let is_remote = |stat: &&Stat| {
        let name = &*stat.comm;
        BATCH_LAUNCHERS.contains(&name) || REMOTE_SHELLS.contains(&name) && launchers_child(stat)
    };
    let Stat { pid, comm, .. } = family.iter().find(is_remote)?;
    let reason =
        format!("any that it has ran elsewhere, through {comm}; a node-agent there would see them");
    Some(Unobserved { pid: pid.cast_unsigned(), cause: Unobserved::ELSEWHERE.into(), reason })
}

/// Finds a process of the job that outlived its command. The command `started` at that clock tick.
fn left_behind(mark: &str, started: u64) -> Option<Unobserved> {
    let processes = procfs::process::all_processes().ok()?.flatten();
    let mut younger =
        processes.filter_map(|it| it.stat().ok()).filter(|it| it.starttime >= started);
    let is_marked = |it: &Stat| {
        Variables::of(it.pid.cast_unsigned()).get(JOB_VARIABLE).is_some_and(|it| it == mark)
    };
    let Stat { pid, comm, .. } = younger.find(is_marked)?;
    let reason = format!("the command ended, and left {comm:?} in the background; have it wait");
    Some(Unobserved { pid: pid.cast_unsigned(), cause: "background".into(), reason })
}
