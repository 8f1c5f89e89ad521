//! Decides from a stack's frames which part of core time its thread is in, and in which function.

use lockstep_model::TimePart;

use super::landmarks::CodeKind;
use crate::reading::{Activity, CallChain, ProgramFunction};

/// What is known of one frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct KnownFrame {
    pub kind: CodeKind,
    /// What the frame's function means, if it is a landmark.
    pub part: Option<TimePart>,
    pub formats: bool,
    pub address: u64,
    /// The start of the frame's function, or else `address`.
    pub function: u64,
    /// Tells one library from another. `None` in the executable.
    pub library: Option<usize>,
}

/// A stack, innermost frame first.
pub(super) struct KnownStack<'a> {
    pub frames: &'a [KnownFrame],
    /// Whether the thread's outermost function was reached.
    pub is_whole: bool,
    /// Whether the last frame's function is known to run outside OpenMP's parallel regions.
    pub ends_in_serial_code: bool,
    /// How many frames are inside an MPI call, if the stack is in one.
    pub in_mpi: Option<usize>,
}

impl KnownStack<'_> {
    /// `None` if there are no frames. A thread that sleeps in the kernel has that sleep's part.
    pub fn activity(&self, asleep: Option<TimePart>) -> Option<Activity> {
        let mut others = self.frames.iter().filter(|frame| frame.kind != CodeKind::System);
        let has_openmp = self.frames.iter().any(|frame| frame.kind == CodeKind::OpenMp);
        let part = match asleep {
            Some(TimePart::Stopped) => TimePart::Stopped,
            _ if self.frames_in_mpi().is_some() => TimePart::Mpi,
            _ if self.waits_for_device(asleep.is_some()) => TimePart::Device,
            Some(part) => part,
            None => self.running_part()?,
        };
        let is_helpers = |root: &KnownFrame| matches!(root.kind, CodeKind::Mpi | CodeKind::Device);
        Some(Activity {
            part,
            function: self.function().filter(|_| part != TimePart::Mpi),
            is_formatting: self.below_program().iter().any(|frame| frame.formats),
            is_under_openmp: (has_openmp || self.is_whole || self.ends_in_serial_code)
                .then_some(has_openmp),
            is_helper: self.is_whole && others.next_back().is_some_and(is_helpers),
            held: None,
        })
    }

    fn frames_in_mpi(&self) -> Option<usize> {
        let shim = self.frames.iter().rposition(|frame| frame.kind == CodeKind::Shim);
        shim.map(|nth| nth + 1).or(self.in_mpi)
    }

    /// The frames below the program's innermost one.
    fn below_program(&self) -> &[KnownFrame] {
        self.frames.split(|frame| frame.kind == CodeKind::Program).next().unwrap_or_default()
    }

    /// What the C library's function means, if the thread is in one that is a landmark.
    pub fn system_part(&self) -> Option<TimePart> {
        let system = self.frames.iter().take_while(|frame| frame.kind == CodeKind::System);
        system.filter_map(|frame| frame.part).next()
    }

    fn running_part(&self) -> Option<TimePart> {
        self.frames.first()?;
        // A runtime is judged by the function through which it was entered.
        let openmp = self.below_program().iter().rfind(|frame| frame.kind == CodeKind::OpenMp);
        let openmp = openmp.map(|entry| entry.part.unwrap_or(TimePart::ThreadIdle));
        // A nameless waiting loop calls small helpers, which look like the program's code.
        let own = self.frames[self.below_program().len()..].iter().take(2);
        let in_doubt = own.filter_map(|frame| frame.part).find(|&it| it == TimePart::Unknown);
        Some(openmp.or(self.system_part()).or(in_doubt).unwrap_or(TimePart::Compute))
    }

    fn waits_for_device(&self, is_asleep: bool) -> bool {
        let is_device = |frame: &&KnownFrame| frame.kind == CodeKind::Device;
        match self.frames.iter().rfind(is_device).map(|entry| entry.part) {
            None => false,
            Some(Some(part)) => part == TimePart::Device,
            // OpenCL's loader jumps into the driver, and a static CUDA runtime calls it by pointers,
            // so no frame names the call. It is a wait unless the driver runs other code, such as
            // a compiler.
            Some(None) => is_asleep || self.below_program().iter().any(|it| is_device(&it)),
        }
    }

    fn function(&self) -> Option<ProgramFunction> {
        // What MPI runs for a query such as `MPI_Wtime` belongs to the function that asks.
        let outside_mpi = self.frames.rsplit(|frame| frame.kind == CodeKind::Mpi).next()?;
        let first = outside_mpi.iter().position(|frame| frame.kind == CodeKind::Program)?;
        let (inner, outer) = outside_mpi[first..].split_first()?;
        let same =
            outer.iter().take_while(|it| it.library.is_some() && it.library == inner.library);
        Some(ProgramFunction {
            start: inner.function,
            entry: same.last().unwrap_or(inner).function,
        })
    }

    /// The program's callers of the MPI call, if the stack is in one and any of them was reached.
    pub fn chain(&self) -> Option<CallChain> {
        let outside = self.frames.get(self.frames_in_mpi()?..)?;
        let mut own = outside.iter().filter(|frame| frame.kind == CodeKind::Program);
        let callers = std::array::from_fn(|_| own.next().map_or(0, |frame| frame.address));
        Some(CallChain { site: outside.first()?.address, callers }).filter(|it| it.callers[0] != 0)
    }
}

#[cfg(test)]
mod tests {
    use CodeKind::{OpenMp, Program, Shim, System};
    use TimePart::{Compute, Io, Sleep, ThreadIdle};

    use super::*;

    const GPU: CodeKind = CodeKind::Device;
    const MPI: CodeKind = CodeKind::Mpi;

    /// Frames whose addresses and functions count from 1.
    fn frames(kinds: &[(CodeKind, Option<TimePart>)]) -> Vec<KnownFrame> {
        let frame = |(address, &(kind, part))| KnownFrame {
            kind,
            part,
            formats: false,
            address,
            function: address,
            library: None,
        };
        (1..).zip(kinds).map(frame).collect()
    }

    fn activity(kinds: &[(CodeKind, Option<TimePart>)], asleep: Option<TimePart>) -> Activity {
        KnownStack {
            frames: &frames(kinds),
            is_whole: true,
            ends_in_serial_code: false,
            in_mpi: None,
        }
        .activity(asleep)
        .unwrap()
    }

    #[test]
    fn the_innermost_runtime_says_what_a_thread_does() {
        let (main, may_spin) = ((Program, None), (Program, Some(TimePart::Unknown)));
        for (kinds, asleep, part) in [
            (&[(System, None), main][..], None, Compute),
            (&[(System, None), (System, Some(Io)), main], None, Io),
            (&[(System, Some(ThreadIdle)), (OpenMp, None), main], None, ThreadIdle),
            (&[(System, None), (OpenMp, Some(Compute)), main, (OpenMp, None)], None, Compute),
            (&[main, (OpenMp, None), main], None, Compute),
            (&[(System, None), main, may_spin, main], None, TimePart::Unknown),
            (&[main, main, may_spin], None, Compute),
            (&[(System, None), (GPU, None), main], Some(ThreadIdle), TimePart::Device),
            (&[(GPU, None), (GPU, Some(TimePart::Device)), main], None, TimePart::Device),
            (&[(GPU, None), (GPU, Some(Compute)), main], None, Compute),
            (&[main, (GPU, None), main], None, Compute),
            (&[(MPI, None), main], None, Compute),
            (&[(System, None), (MPI, None), (Shim, None), main], Some(Sleep), TimePart::Mpi),
        ] {
            assert_eq!(activity(kinds, asleep).part, part, "{kinds:?}");
        }
    }

    #[test]
    fn a_thread_that_a_runtime_started_is_a_helper() {
        let is_helper =
            |root| activity(&[(Program, None), (root, None), (System, None)], None).is_helper;
        assert_eq!([GPU, MPI, OpenMp, Program].map(is_helper), [true, true, false, false]);
    }

    #[test]
    fn callers_step_over_bindings_and_runtimes() {
        let frames = frames(&[MPI, MPI, Program, OpenMp, Program, System].map(|it| (it, None)));
        let chain = KnownStack {
            frames: &frames,
            is_whole: true,
            ends_in_serial_code: false,
            in_mpi: Some(1),
        }
        .chain();
        assert_eq!(chain, Some(CallChain { site: 2, callers: [3, 5, 0, 0] }));
    }
}
