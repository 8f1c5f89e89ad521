//! Looks at a job's processes while it has no rank, so that its report can say why it had none.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use lockstep_model::Unobserved;
use lockstep_observe::{Absence, JOB_VARIABLE};
use lockstep_sys::process::{Variables, family, stat_of};
use procfs::process::Stat;

use crate::spawn::is_launcher;

/// A launch that goes wrong can be over in 30 ms, and a script can run for days.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_secs(1)];
/// The pause is this part of the job's age,
const LOOKS_AN_AGE: u32 = 50;
/// and at least this many times as long as the last look took.
const REST_A_LOOK: u32 = 10;

/// Their tasks are not their descendants, even on this machine.
const BATCH_LAUNCHERS: [&str; 6] = ["srun", "aprun", "jsrun", "sbatch", "qsub", "bsub"];
const REMOTE_SHELLS: [&str; 5] = ["ssh", "rsh", "pbs_tmrsh", "blaunch", "qrsh"];

/// Dropping it ends the search.
pub(crate) struct RankSearch {
    conclude: Sender<()>,
    thread: JoinHandle<Vec<Unobserved>>,
}

impl RankSearch {
    /// `mark` is the job's value of [`JOB_VARIABLE`], and `shim` the PMPI library if the job must
    /// load it to be seen.
    pub(crate) fn start(leader: u32, mark: String, shim: Option<PathBuf>) -> io::Result<Self> {
        let (conclude, conclusion) = mpsc::channel();
        let search = move || {
            let (began, mut absence) = (Instant::now(), shim.map(Absence::new));
            let mut remote = None;
            let born = stat_of(leader.cast_signed()).map_or(u64::MAX, |stat| stat.starttime);
            loop {
                let (look, processes) = (Instant::now(), family(leader));
                remote = remote.or_else(|| remote_launch(&processes));
                if let Some(absence) = &mut absence {
                    processes.iter().for_each(|stat| absence.note(stat.pid.cast_unsigned()));
                }
                let pause = (began.elapsed() / LOOKS_AN_AGE).clamp(PAUSES[0], PAUSES[1]);
                match conclusion.recv_timeout(pause.max(look.elapsed() * REST_A_LOOK)) {
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Vec::new(),
                    Ok(()) => {
                        let mut reasons: Vec<_> =
                            absence.iter().flat_map(Absence::explain).chain(remote).collect();
                        reasons
                            .extend(reasons.is_empty().then(|| left_behind(&mark, born)).flatten());
                        return reasons;
                    }
                }
            }
        };
        Ok(Self {
            conclude,
            thread: thread::Builder::new().name("rank-search".into()).spawn(search)?,
        })
    }

    /// The processes that show why no rank was seen.
    pub(crate) fn reasons(self) -> Vec<Unobserved> {
        // If the thread has gone, it has panicked and said so.
        let _ = self.conclude.send(());
        self.thread.join().unwrap_or_default()
    }
}

/// A process that starts ranks where we cannot see them.
fn remote_launch(family: &[Stat]) -> Option<Unobserved> {
    let launchers_child =
        |stat: &Stat| family.iter().any(|it| it.pid == stat.ppid && is_launcher(&it.comm));
    let is_remote = |stat: &&Stat| {
        let name = &*stat.comm;
        BATCH_LAUNCHERS.contains(&name) || REMOTE_SHELLS.contains(&name) && launchers_child(stat)
    };
    let Stat { pid, comm, .. } = family.iter().find(is_remote)?;
    let reason =
        format!("any that it has ran elsewhere, through {comm}; a node-agent there would see them");
    Some(Unobserved { pid: pid.cast_unsigned(), cause: Unobserved::ELSEWHERE.into(), reason })
}

/// A process of the job that has outlived its command, which was `born` at that clock tick.
fn left_behind(mark: &str, born: u64) -> Option<Unobserved> {
    let processes = procfs::process::all_processes().ok()?.flatten();
    let mut younger = processes.filter_map(|it| it.stat().ok()).filter(|it| it.starttime >= born);
    let is_marked = |it: &Stat| {
        Variables::of(it.pid.cast_unsigned()).get(JOB_VARIABLE).is_some_and(|it| it == mark)
    };
    let Stat { pid, comm, .. } = younger.find(is_marked)?;
    let reason = format!("the command ended, and left {comm:?} in the background; have it wait");
    Some(Unobserved { pid: pid.cast_unsigned(), cause: "background".into(), reason })
}
