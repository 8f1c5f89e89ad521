//! Why a process with an MPI library never reported through the PMPI library.
//!
//! Only the names of its files are noted while it runs. They are read afterwards, and only if the
//! job had no rank at all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lockstep_abi::shim::FILE_NAME;
use lockstep_model::Unobserved;
use procfs::process::{MMPermissions, MMapPath, Process};

use super::identity::ProcessVariables;
use super::unobservable::NO_CALLS;
use crate::binary::mapping::is_mpi_plugin;
use crate::binary::{FileCache, MpiSymbols};

/// A script can start processes without end, and the first tell enough.
const MAX_PROCESSES: usize = 1024;

/// What was seen of the processes that may be ranks.
pub struct MissingRanks {
    shim: PathBuf,
    processes: BTreeMap<u32, LoadedFiles>,
}

#[derive(Default)]
struct LoadedFiles {
    program: PathBuf,
    has_rank_number: bool,
    /// The files of its code.
    files: BTreeSet<PathBuf>,
    /// Its `LD_PRELOAD`.
    preloaded: Vec<PathBuf>,
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl MissingRanks {
    /// For a job that was given this PMPI library.
    pub fn new(shim: PathBuf) -> Self {
        Self { shim, processes: BTreeMap::new() }
    }

    /// Looks at a process of the job.
    pub fn note(&mut self, pid: u32) {
        if self.processes.len() >= MAX_PROCESSES {
            return;
        }
        let Some(now) = LoadedFiles::of(pid) else { return };
        match self.processes.get_mut(&pid) {
            // A process that is exiting shows only some of its files.
            Some(known) if known.program == now.program => known.files.extend(now.files),
            _ => {
                self.processes.insert(pid, now);
            }
        }
    }

    /// Each process that had an MPI library, with the reason that it was not seen.
    pub fn explain(&self) -> Vec<Unobserved> {
        let catalog = FileCache::default();
        let explain = |(&pid, loaded): (&u32, &LoadedFiles)| {
            let (cause, reason) = loaded.explain(&self.shim, |file| catalog.look_up(file).ok())?;
            Some(Unobserved { pid, cause: cause.into(), reason })
        };
        let explained = |numbered: bool| -> Vec<Unobserved> {
            self.processes
                .iter()
                .filter(|(_, it)| it.has_rank_number == numbered)
                .filter_map(explain)
                .collect()
        };
        // Beside ranks, the others are launchers into which a preloaded tool has drawn MPI.
        Some(explained(true)).filter(|ranks| !ranks.is_empty()).unwrap_or_else(|| explained(false))
    }
}

impl LoadedFiles {
    /// `None` unless a launcher started it as a rank, or it has a library with MPI's name.
    fn of(pid: u32) -> Option<Self> {
        let process = Process::new(pid.cast_signed()).ok()?;
        let program = process.exe().ok()?;
        let code =
            process.maps().ok()?.into_iter().filter(|it| it.perms.contains(MMPermissions::EXECUTE));
        let files: BTreeSet<PathBuf> = code
            .filter_map(
                |map| if let MMapPath::Path(path) = map.pathname { Some(path) } else { None },
            )
            .collect();
        let has_mpi = files.iter().any(|file| name(file).starts_with("libmpi"));
        let has_rank_number = ProcessVariables::of(pid).rank().is_some();
        if !has_mpi && !has_rank_number {
            return None;
        }
        let preload = process.environ().ok()?.remove(std::ffi::OsStr::new("LD_PRELOAD"));
        let preload = preload.unwrap_or_default().to_string_lossy().into_owned();
        let preloaded =
            preload.split([':', ' ']).filter(|it| !it.is_empty()).map(Into::into).collect();
        // After an `exec` in between, these would be the facts of two programs.
        (process.exe().ok()? == program).then_some(Self {
            program,
            has_rank_number,
            files,
            preloaded,
        })
    }

    fn explain(
        &self,
        shim: &Path,
        read: impl Fn(&Path) -> Option<Arc<MpiSymbols>>,
    ) -> Option<(&'static str, String)> {
        let others = self.files.iter().filter(|file| name(file) != FILE_NAME);
        let objects: Vec<_> = others.filter_map(|file| Some((file, read(file)?))).collect();
        let (library, _) =
            objects.iter().find(|(_, it)| it.library.is_some() || it.has_stripped_mpi)?;
        let callers = objects.iter().filter(|(_, it)| it.is_caller()).map(|(file, _)| name(file));
        let is_mpis_own = |name: &str| name.starts_with("libmpi") || is_mpi_plugin(name.as_bytes());
        let callers: Vec<String> = callers.filter(|name| !is_mpis_own(name)).collect();
        let before_ours = self.preloaded.iter().map(|it| name(it)).take_while(|it| it != FILE_NAME);
        // A library is mapped under its full name, which can have a version after that of its link.
        let mut tools = before_ours.filter(|tool| callers.iter().any(|it| it.starts_with(&**tool)));
        let (program, shim) = (name(&self.program), shim.display());
        const USE_EBPF: &str = "run with sudo, so that eBPF sees it";

        Some(if **library == self.program {
            (
                "static",
                format!(
                    "{program} has MPI linked in, where no preloaded library is called; {USE_EBPF}"
                ),
            )
        } else if let Some(tool) = tools.next() {
            (
                "hidden",
                format!(
                    "another PMPI tool, {tool}, hid its calls; put {shim} before it in LD_PRELOAD"
                ),
            )
        } else if self.files.iter().all(|file| name(file) != FILE_NAME) {
            (
                "not_preloaded",
                format!(
                    "it did not load {shim}: its LD_PRELOAD was replaced, or it cannot read that file"
                ),
            )
        } else if objects.iter().any(|(file, it)| **file == self.program && it.calls_pmpi) {
            ("hidden", format!("another PMPI tool, inside {program}, hid its calls; {USE_EBPF}"))
        } else if callers.is_empty() {
            (
                "handle",
                format!(
                    "{program} calls MPI through a handle to {}, which passes a preloaded library by; {USE_EBPF}",
                    name(library)
                ),
            )
        } else {
            (NO_CALLS, "it never called MPI_Init, or a sandbox or another LOCKSTEP_SOCKET kept it from reporting".into())
        })
    }
}
