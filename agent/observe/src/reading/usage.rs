//! What a rank's threads have done with their cores, and what the rank has used.

use lockstep_model::{FileBytes, TimePart};

/// One of the program's functions, by its address in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ProgramFunction {
    pub start: u64,
    /// The start of the function by which its library was entered, or `start` in the executable.
    pub entry: u64,
}

/// What one stack shows its thread doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Activity {
    /// All of MPI is [`TimePart::Mpi`] here. The calls' own times tell MPI-IO from the rest.
    pub part: TimePart,
    /// The innermost function of the program.
    pub function: Option<ProgramFunction>,
    /// Whether that function has called `printf`, `scanf` or their kin.
    pub is_formatting: bool,
    /// Whether an OpenMP runtime is on the stack. `None` if the stack's outer frames are missing.
    pub is_under_openmp: Option<bool>,
    /// Whether the thread was started by MPI or by a GPU's runtime, and so is not the program's.
    pub is_helper: bool,
    /// The stack's number, if the activity is unknown until a reading has it as `released`.
    pub held: Option<u32>,
}

impl Activity {
    /// An activity that no stack was needed to tell.
    pub fn of(part: TimePart) -> Self {
        Self {
            part,
            function: None,
            is_formatting: false,
            is_under_openmp: None,
            is_helper: false,
            held: None,
        }
    }
}

/// The return addresses above an MPI call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallChain {
    /// The call's own, which can be in a language binding.
    pub site: u64,
    /// The first few in the program's code, the nearest first, and then zeroes.
    pub callers: [u64; 4],
}

/// One thread's time since the previous reading.
#[derive(Clone, Debug, Default)]
pub(crate) struct ThreadUsage {
    pub tid: u32,
    /// For how long the thread has lived. What is neither running nor queued was asleep.
    pub elapsed_ns: u64,
    pub running_ns: u64,
    pub queued_ns: u64,
    /// The samples of the running thread, each with the time that it stands for.
    pub running: Vec<(Activity, u64)>,
    /// Each time that the thread was found asleep.
    pub asleep: Vec<Activity>,
}

/// What the kernel has done for a rank, by which its time there is divided where samples cannot be
/// taken in the kernel.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KernelWork {
    pub page_faults: u64,
    /// Calls of `read`, `write` and their kin.
    pub file_calls: u64,
    pub file_bytes: u64,
}

/// A rank's threads since the previous reading.
#[derive(Debug, Default)]
pub(crate) struct UsageReading {
    /// The main thread first. A thread that is missing has ended.
    pub threads: Vec<ThreadUsage>,
    /// The CPU time of threads that came and went between two listings.
    pub unseen_ns: u64,
    /// Present if the samples leave out the kernel.
    pub kernel_work: Option<KernelWork>,
    /// Whether the observer has itself been stopped together with the job, as by Ctrl-Z.
    pub was_stopped: bool,
    /// The callers of the samples in MPI, each with the time that it stands for.
    pub chains: Vec<(CallChain, u64)>,
    /// Functions whose samples so far passed for computing, but which MPI had called.
    pub callbacks: Vec<ProgramFunction>,
    /// What the held stacks with these numbers have turned out to show.
    pub released: Vec<(u32, Activity)>,
}

/// What a rank has used so far. What could not be read is `None`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RankResources {
    /// How many CPUs its threads may run on between them.
    pub cpus: Option<u32>,
    pub peak_rss_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub files: Option<FileBytes>,
}
