//! Starts a rank's sampler, keeps its map of the code fresh, and sets its rate.

use std::io;
use std::sync::Arc;

use lockstep_sys::clock::{kernel_monotonic_ns, monotonic_ns};
use lockstep_sys::process::stat_of;
use procfs::process::StatFlags;

use crate::binary::Communicators;
use crate::budget::{Budget, ReadingPace};
use crate::discover::MappedMpi;
use crate::sample::{
    CodeFiles, CodeMap, JobFindings, MpiCode, SampleAccess, SampleRate, Sampler, sample_access,
};

/// The least time between two loads of the code, at first. It grows up to the second value.
const RELOAD_NS: [u64; 2] = [50_000_000, 5_000_000_000];
/// The rings have room for the samples of this much time at the usual rate, within these numbers.
const READING_NS: u64 = 500_000_000;
const PER_READING: [u64; 2] = [14, 100];
/// The cost that sets the pace of readings where no samples can be taken.
const UNSAMPLED_COST_NS: u64 = 100_000;
/// The period while the sampler looks for the end of `MPI_Init`, and for how long it is that short.
const STARTING_PERIOD_NS: u64 = 4_513_711;
const STARTING_NS: u64 = 10_000_000_000;

/// What the samplers of all ranks share.
pub(super) struct NodeSampling {
    pub budget: Budget,
    pub files: Arc<CodeFiles>,
    /// How many threads are sampled, or soon will be.
    pub threads: usize,
    /// Whether any of them has a perf event of its own.
    pub has_thread_events: bool,
    pub pace: ReadingPace,
}

/// The result of a task from [`RankSampling::task`].
pub(crate) enum SamplerUpdate {
    Started(io::Result<Box<Sampler>>),
    Reloaded(CodeMap),
    /// The result of [`find_world`].
    Searched(Option<u64>),
}

pub(super) fn mpi_code(mpi: &MappedMpi) -> MpiCode {
    MpiCode { library: Arc::clone(&mpi.library), bias: mpi.bias, plans: mpi.plans.clone() }
}

/// The time, if the process has called `MPI_Init`. A forked child has only a copy of its parent's world.
fn find_world(pid: u32, MpiCode { library, bias, .. }: &MpiCode) -> Option<u64> {
    let is_fork = stat_of(pid.cast_signed())?.flags().ok()?.contains(StatFlags::PF_FORKNOEXEC);
    let has_world =
        !is_fork && Communicators::discover(pid, &library.globals.moved(*bias)).has_world();
    has_world.then(kernel_monotonic_ns)
}

pub(crate) struct RankSampling {
    pub sampler: Option<Box<Sampler>>,
    /// Shared with the job's other ranks.
    pub findings: JobFindings,
    /// `None` if the rank has the PMPI library, whose frames tell when it is in MPI.
    code: Option<MpiCode>,
    /// Whether the sampler's map was made without all of `code`.
    has_new_code: bool,
    created_at: u64,
    /// When the code may next be loaded. `None` while a task runs, and after a failure.
    next_load: Option<u64>,
    reload_ns: u64,
}

impl RankSampling {
    pub fn new(code: Option<MpiCode>) -> Self {
        let (created_at, reload_ns) = (monotonic_ns(), RELOAD_NS[0]);
        Self {
            sampler: None,
            findings: JobFindings::default(),
            code,
            has_new_code: false,
            created_at,
            next_load: Some(0),
            reload_ns,
        }
    }

    /// Whether `code` is the sampled library at the same address. If not, the process has run `exec`.
    pub fn is_for(&self, code: &MpiCode) -> bool {
        let key = |code: &MpiCode| (code.library.version, code.bias);
        self.code.as_ref().map(key) == Some(key(code))
    }

    /// Whether samples know the rank's MPI calls by their names.
    pub fn names_calls(&self) -> bool {
        self.code.is_some()
    }

    /// Takes in a later scan of the process.
    pub fn on_rescanned(&mut self, code: MpiCode) {
        let Some(MpiCode { plans, .. }) = &mut self.code else { return };
        for plan in code.plans {
            if !plans.iter().any(|known| known.function == plan.function) {
                plans.push(plan);
                self.has_new_code = true;
            }
        }
    }

    /// Sets the sampler's rate. Returns a task that starts it, loads its code again, or looks whether
    /// `MPI_Init` has been missed, if one of those is due.
    pub(super) fn task(
        &mut self,
        pid: u32,
        has_started: bool,
        node: &NodeSampling,
    ) -> Option<impl FnOnce() -> SamplerUpdate + Send + use<>> {
        let (now, budget) = (monotonic_ns(), node.budget);
        let least_ns = node.pace.thread_period_ns(node.threads);
        let is_starting = !has_started && now - self.created_at < STARTING_NS;
        let period_ns =
            move |usual_ns: u64| if is_starting { STARTING_PERIOD_NS } else { usual_ns };
        let usual_ns = move |access: Option<SampleAccess>| {
            budget.sample_period_ns(access.map_or(UNSAMPLED_COST_NS, |it| it.cost_ns)).max(least_ns)
        };
        if let Some(sampler) = &mut self.sampler {
            let shortest_ns = READING_NS / 2 / (sampler.rate().per_reading as u64 + 1);
            sampler.set_node_has_thread_events(node.has_thread_events);
            sampler.set_period(period_ns(usual_ns(sampler.access()).max(shortest_ns)));
        }
        let is_stale =
            self.sampler.as_ref().is_none_or(|it| it.has_stale_code() || self.has_new_code);
        let is_in_doubt =
            !has_started && self.sampler.as_ref().is_none_or(|it| it.lifecycle.is_in_doubt());
        self.next_load.take_if(|at| (is_stale || is_in_doubt) && *at <= now)?;
        self.has_new_code = false;
        let (code, files, is_running) =
            (self.code.clone(), Arc::clone(&node.files), self.sampler.is_some());
        let findings = self.findings.clone();
        Some(move || {
            let load = || CodeMap::load(pid, code.as_ref(), &files);
            let search = || find_world(pid, code.as_ref().filter(|_| is_in_doubt)?);
            if is_running && is_stale {
                return SamplerUpdate::Reloaded(load());
            } else if is_running {
                return SamplerUpdate::Searched(search());
            }
            // Beside the PMPI library, the sampler makes do with `/proc` if it must.
            let access =
                if code.is_some() { sample_access().map(Some) } else { Ok(sample_access().ok()) };
            SamplerUpdate::Started(access.and_then(|access| {
                let usual_ns = usual_ns(access);
                let per_reading =
                    (READING_NS / usual_ns).clamp(PER_READING[0], PER_READING[1]) as usize;
                let rate = SampleRate { period_ns: period_ns(usual_ns), per_reading };
                let world_found_at = search();
                let mut sampler = Box::new(Sampler::start(pid, rate, access, findings, load)?);
                sampler.lifecycle.world_found_at = world_found_at;
                Ok(sampler)
            }))
        })
    }

    /// Fails if the sampler could not be started. It is not tried again.
    pub fn on_update(&mut self, update: SamplerUpdate) -> io::Result<()> {
        match (update, &mut self.sampler) {
            (SamplerUpdate::Started(sampler), slot) => *slot = Some(sampler?),
            (SamplerUpdate::Reloaded(code), Some(sampler)) => sampler.set_code(code),
            (SamplerUpdate::Searched(at), Some(sampler)) => sampler.lifecycle.world_found_at = at,
            (_, None) => {}
        }
        self.next_load = Some(monotonic_ns() + self.reload_ns);
        self.reload_ns = (self.reload_ns * 3 / 2).min(RELOAD_NS[1]);
        Ok(())
    }

    /// The most time that may pass between two readings.
    pub fn reading_ns(&self) -> Option<u64> {
        self.sampler
            .as_ref()
            .map(|it| it.rate())
            .map(|it| it.period_ns * (it.per_reading as u64 + 1))
    }
}
