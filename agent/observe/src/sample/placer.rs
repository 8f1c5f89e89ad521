//! Decides from a stack's frames whether its thread was in MPI.
//!
//! A stack can be deeper than its copy. The frame at which the copy ends is then known by its
//! function and its address on the stack, which together tell one chain of callers from another.
//! Those callers are read from the live process, at a moment when they are on its stack. Until then
//! the samples are *pending*.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};

use lockstep_abi::{CallKind, CallSiteKey, Function};
use lockstep_model::TimePart;

use super::activity::{KnownFrame, KnownStack};
use super::code_map::CodeMap;
use super::findings::{FileFunction, JobFindings};
use super::held::HeldStacks;
use super::landmarks::CodeKind;
use super::owner::CodeOwner;
use super::unwinder::{SampledFrame, SampledRegisters, StackCopy, StackEnd, StackUnwinder};
use crate::binary::mapping::MappingKind;
use crate::reading::{Activity, CallChain, ProgramFunction, StackPlace};

/// The most stacks that are kept while they are pending, and how many are tried at one reading.
const MAX_PENDING: usize = 64;
const TRIES_PER_READING: usize = 16;
/// A pending stack's samples become unknown after this many tries.
const MAX_TRIES: u32 = 40;
/// After this many tries, the map of the code is made again.
const STALE_TRIES: u32 = 2;
/// The most entries in each table of what earlier stacks have shown.
const MAX_LEARNED: usize = 1 << 13;
/// The room for a return address and for all the registers that a function must preserve.
const SAVED_BYTES: u64 = if cfg!(target_arch = "aarch64") { 96 } else { 56 };
/// How much of the stack above an MPI call goes into its digest.
const CALLER_BYTES: u64 = 512;

/// Reads eight bytes of the process as it is now.
pub(crate) trait LiveMemory: FnMut(u64) -> Option<u64> {}
impl<F: FnMut(u64) -> Option<u64>> LiveMemory for F {}

/// A place, with the call site if the place is a call and its caller was reached.
pub(super) type Placed = (StackPlace, Option<CallSiteKey>);

/// What a stack shows besides its place.
#[derive(Clone, Copy)]
pub(crate) struct StackFindings {
    pub activity: Option<Activity>,
    pub chain: Option<CallChain>,
    /// Whether MPI was reading or writing a descriptor, and not for MPI-IO as far as is known.
    pub is_mpi_transfer: bool,
}

/// The function at which unwinding stopped, and the address of the word that it lacked. For code
/// that is not in the map, its page and 0.
type StackContext = (u64, u64);

struct PendingStack {
    number: u32,
    registers: SampledRegisters,
    bytes: Vec<u8>,
    tries: u32,
    /// The function whose computing the stack's samples are taken for meanwhile.
    function: Option<ProgramFunction>,
}

/// Where samples have found one mapping's code.
#[derive(Clone, Copy, Default)]
struct MappingUse {
    in_call: bool,
    outside: bool,
}

pub(crate) struct Placer {
    unwinder: StackUnwinder,
    /// The frames of the latest stack.
    frames: Vec<SampledFrame>,
    /// The index of the outermost of them that is in an MPI function.
    call_frame: Option<usize>,
    /// Why the latest sample has no more frames.
    end: StackEnd,
    /// By the mapping's index.
    uses: Vec<MappingUse>,
    known: HashMap<StackContext, Placed>,
    /// Functions that have been found outside any MPI call.
    program_functions: HashSet<u64>,
    /// Return addresses in MPI's code from which it has been seen to call other code than the
    /// program's.
    internal_calls: HashSet<u64>,
    /// Functions that have been found to start OpenMP's parallel regions, or to call one that does.
    serial_functions: HashSet<u64>,
    pending: BTreeMap<StackContext, PendingStack>,
    /// The functions of pending stacks that have turned out to be inside MPI.
    pub callbacks: Vec<ProgramFunction>,
    last_number: u32,
    held: HeldStacks,
    /// What the held stacks with these numbers have turned out to show.
    pub released: Vec<(u32, Activity)>,
    findings: JobFindings,
    /// Whether a thread has been seen in code that was mapped after the map was made, or the map
    /// lacks a file that a second try may read.
    pub is_stale: bool,
}

impl Placer {
    pub fn new(code: CodeMap, findings: JobFindings) -> Self {
        Self {
            is_stale: !code.unread().is_empty(),
            uses: vec![MappingUse::default(); code.mappings.len()],
            unwinder: StackUnwinder::new(code),
            frames: Vec::new(),
            call_frame: None,
            end: StackEnd::Broken,
            known: HashMap::new(),
            program_functions: HashSet::new(),
            internal_calls: HashSet::new(),
            serial_functions: HashSet::new(),
            pending: BTreeMap::new(),
            callbacks: Vec::new(),
            last_number: 0,
            held: HeldStacks::default(),
            released: Vec::new(),
            findings,
        }
    }

    /// Takes a newer map of the process's code. Pending samples stay pending, and held stacks are
    /// [`released`](Self::released).
    pub fn set_code(&mut self, code: CodeMap) {
        let is_no_better = code.unread() == self.code().unread();
        let fresh = Self::new(code, self.findings.clone());
        let Self { pending, last_number, held, released, .. } = std::mem::replace(self, fresh);
        (self.pending, self.last_number) = (pending, last_number);
        (self.held, self.released) = (held, released);
        self.is_stale &= !is_no_better;
        for stack in self.held.take() {
            self.end = self.unwinder.unwind(stack.copy(), |_| None, &mut self.frames);
            let place = self.decide(self.end).map_or(StackPlace::Unknown, |(place, _)| place);
            let activity = self.describe(place, stack.asleep).activity;
            let activity = activity.filter(|_| self.missing_code(activity).is_none());
            self.released.push((stack.number, activity.unwrap_or(Activity::of(TimePart::Unknown))));
        }
    }

    /// Whether a thread at this instruction is on the page where the kernel steps over a probe.
    pub(super) fn is_stepping(&self, instruction: u64) -> bool {
        let code = &self.unwinder.code;
        code.mapping_at(instruction)
            .is_some_and(|it| code.mappings[it].kind == MappingKind::Uprobes)
    }

    /// Whether this instruction is in an MPI function itself, which is where probes are.
    pub(super) fn is_in_function(&self, instruction: u64) -> bool {
        self.unwinder.code.function_at(instruction).is_some()
    }

    /// Where a running thread was when this copy was taken.
    pub fn place(&mut self, copy: StackCopy) -> (StackPlace, Option<CallSiteKey>) {
        self.end = self.unwinder.unwind(copy, |_| None, &mut self.frames);
        self.decide(self.end).unwrap_or_else(|context| (self.defer(context, copy), None))
    }

    /// Where a sleeping thread is. Its whole stack can be read, since it does not change.
    pub(super) fn place_asleep(&mut self, copy: StackCopy, memory: impl LiveMemory) -> Placed {
        self.end = self.unwinder.unwind(copy, memory, &mut self.frames);
        self.decide(self.end).unwrap_or_else(|context| (self.defer(context, copy), None))
    }

    /// Like [`describe`](Self::describe), but holds the latest sample's `copy` if it takes a newer
    /// map to tell the activity.
    pub(super) fn describe_or_hold(
        &mut self,
        copy: StackCopy,
        place: StackPlace,
        asleep: Option<TimePart>,
    ) -> StackFindings {
        let mut found = self.describe(place, asleep);
        if let Some(address) = self.missing_code(found.activity) {
            let held = self.held.add(copy, address, asleep);
            found.activity = Some(Activity { held, ..Activity::of(TimePart::Unknown) });
        }
        found
    }

    /// The address in unknown code at which the latest sample's frames end, unless they have settled
    /// its `activity` before that.
    fn missing_code(&self, activity: Option<Activity>) -> Option<u64> {
        let StackEnd::Unmapped(address) = self.end else { return None };
        let is_settled = activity.is_some_and(|it| {
            it.function.is_some()
                || matches!(it.part, TimePart::Mpi | TimePart::Io | TimePart::Stopped)
        });
        (!is_settled).then_some(address)
    }

    /// What the thread of the latest sample was doing, given its `place`, and why it was `asleep`
    /// if it was.
    pub fn describe(&mut self, place: StackPlace, asleep: Option<TimePart>) -> StackFindings {
        let frames: Vec<KnownFrame> = self.frames.iter().map(|it| self.known_frame(it)).collect();
        if let Some(runtime) = frames.iter().rposition(|it| it.kind == CodeKind::OpenMp) {
            let callers = frames[runtime..].iter().filter(|it| it.kind == CodeKind::Program);
            make_room(&mut self.serial_functions, HashSet::len)
                .extend(callers.map(|it| it.function));
        }
        let inside = || self.call_frame.map_or(frames.len(), |nth| nth + 1);
        let stack = KnownStack {
            frames: &frames,
            is_whole: self.end == StackEnd::Whole,
            ends_in_serial_code: frames
                .last()
                .is_some_and(|it| self.serial_functions.contains(&it.function)),
            in_mpi: place.is_in_mpi().then(inside),
        };
        let activity = stack.activity(asleep);
        let is_mpi_io = matches!(place, StackPlace::Call(it) if it.kind() == CallKind::Io);
        StackFindings {
            activity,
            chain: stack.chain(),
            is_mpi_transfer: activity.is_some_and(|it| it.part == TimePart::Mpi)
                && !is_mpi_io
                && stack.system_part() == Some(TimePart::Io),
        }
    }

    /// Tells the MPI call of the latest sample from the next one at its site. A loop of calls keeps its
    /// counter in the caller's frame, or in a register that the function or its callee saves.
    pub(super) fn call_digest(&self, copy: StackCopy) -> Option<u64> {
        let nth = self.call_frame.filter(|&nth| nth > 1)?;
        let saved = self.frames[nth].stack.saturating_sub(SAVED_BYTES);
        let caller = self.frames.get(nth + 1)?.stack;
        let mut digest = DefaultHasher::new();
        digest.write(copy.slice(saved..caller.saturating_add(CALLER_BYTES)));
        Some(digest.finish())
    }

    fn known_frame(&self, frame: &SampledFrame) -> KnownFrame {
        let mapping = &self.unwinder.code.mappings[frame.mapping];
        let (file, address) = (mapping.file.as_deref(), frame.address.address());
        let in_file = frame.address.address_for_lookup().wrapping_sub(mapping.bias());
        let is_stub =
            file.is_some_and(|it| it.landmarks.stubs.iter().any(|it| it.contains(&in_file)));
        // Samples find MPI's own files outside calls too: in a binding, or in `MPI_Wtime`.
        let is_mpi = file.is_some_and(|it| {
            !it.is_program && (it.symbols.is_binding || it.symbols.library.is_some())
        });
        let kind = match file.map(|file| file.landmarks.kind_at(in_file)).unwrap_or_default() {
            _ if matches!(mapping.kind, MappingKind::Vdso | MappingKind::Uprobes) => {
                CodeKind::System
            }
            CodeKind::Program if is_stub => CodeKind::System,
            CodeKind::Program if is_mpi || self.owner(frame) == CodeOwner::Mpi => CodeKind::Mpi,
            kind => kind,
        };
        KnownFrame {
            kind,
            part: file.and_then(|file| file.landmarks.part_at(in_file)),
            formats: file.is_some_and(|file| file.landmarks.formats_at(in_file)),
            address,
            function: frame.function.unwrap_or(address),
            library: file.filter(|file| !file.is_program).map(|_| frame.mapping),
        }
    }

    pub(super) fn code(&self) -> &CodeMap {
        &self.unwinder.code
    }

    /// Tries some of the pending stacks again. Returns the numbers that now have a place.
    pub(super) fn retry(&mut self, mut memory: impl LiveMemory) -> Vec<(u32, StackPlace)> {
        let mut due: Vec<_> =
            self.pending.iter().map(|(&context, it)| (it.tries, context)).collect();
        due.sort_unstable();
        let mut placed = Vec::new();
        for (_, context) in due.into_iter().take(TRIES_PER_READING) {
            let Some(stack) = self.pending.remove(&context) else { continue };
            let copy = StackCopy { registers: stack.registers, bytes: &stack.bytes };
            let end = self.unwinder.unwind(copy, |_| None, &mut self.frames);
            let found = self.decide(end).ok().or_else(|| self.complete(copy, end, &mut memory));
            // The callers may be in code that no sample has shown to be missing from the map.
            self.is_stale |= found.is_none() && stack.tries == STALE_TRIES;
            match found {
                Some((place, _)) => {
                    self.callbacks.extend(stack.function.filter(|_| place.is_in_mpi()));
                    placed.push((stack.number, place));
                }
                None if stack.tries >= MAX_TRIES => {
                    placed.push((stack.number, StackPlace::Unknown))
                }
                None => {
                    self.pending.insert(context, PendingStack { tries: stack.tries + 1, ..stack });
                }
            }
        }
        placed
    }

    fn defer(&mut self, context: StackContext, copy: StackCopy) -> StackPlace {
        if self.pending.len() >= MAX_PENDING && !self.pending.contains_key(&context) {
            return self
                .by_owner()
                .filter(|place| place.is_in_mpi())
                .unwrap_or(StackPlace::Unknown);
        }
        let function = self.describe(StackPlace::Program, None).activity.and_then(|it| it.function);
        let stack = self.pending.entry(context).or_insert_with(|| {
            self.last_number = self.last_number.wrapping_add(1);
            let (registers, bytes) = (copy.registers, copy.bytes.to_vec());
            PendingStack { number: self.last_number, registers, bytes, tries: 0, function }
        });
        StackPlace::Pending(stack.number)
    }

    /// The place of the latest frames, or else the context whose callers must be found first.
    fn decide(&mut self, end: StackEnd) -> Result<Placed, StackContext> {
        let call = self.outermost_call();
        self.call_frame = call.map(|(nth, _)| nth);
        if let Some((nth, function)) = call {
            self.learn(nth + 1);
            let site = |it: &SampledFrame| CallSiteKey { function, address: it.address.address() };
            return Ok((StackPlace::Call(function), self.frames.get(nth + 1).map(site)));
        }
        if self.frames.iter().any(|frame| self.is_in_shim(frame)) {
            return Ok((StackPlace::Library, None));
        }
        let last = self.frames.last().and_then(|frame| frame.function);
        match end {
            StackEnd::Whole if !self.may_have_skipped_mpi() => {
                self.learn(0);
                Ok((StackPlace::Program, None))
            }
            StackEnd::Whole => Ok((self.guessed_place(), None)),
            StackEnd::Broken => Ok((self.by_owner().unwrap_or(StackPlace::Unknown), None)),
            StackEnd::Unmapped(address) => {
                self.is_stale = true;
                Err((address >> 12, 0))
            }
            StackEnd::Cut(at) => {
                let function = last.unwrap_or(0);
                let is_programs = self.program_functions.contains(&function)
                    && self.frames.last().is_some_and(|it| self.owner(it) != CodeOwner::Shared);
                let cannot_be_called_back = !self.unwinder.code.may_call_back
                    && self.outermost_owner() == Some(CodeOwner::Program);
                match self.known.get(&(function, at)) {
                    Some(&placed) => Ok(placed),
                    None if is_programs || cannot_be_called_back => Ok((StackPlace::Program, None)),
                    None => Err((function, at)),
                }
            }
        }
    }

    /// Unwinds a stack that was cut through the live process, whose thread may have moved on. If
    /// what is there now is not a chain of callers, other ranks may have found the function, and a
    /// stack in MPI's code is placed in MPI anyway.
    fn complete(
        &mut self,
        copy: StackCopy,
        end: StackEnd,
        memory: &mut impl LiveMemory,
    ) -> Option<Placed> {
        let StackEnd::Cut(at) = end else { return None };
        let last = self.frames.last()?;
        let (context, function) = ((last.function?, at), self.file_function(last));
        let in_library = self.by_owner().filter(|place| place.is_in_mpi());
        let end = self.unwinder.unwind(copy, &mut *memory, &mut self.frames);
        if end != StackEnd::Whole || !self.is_chain_of_callers(memory) {
            let elsewhere = function.and_then(|function| self.findings.place_of(function));
            return elsewhere.or(in_library).map(|place| (place, None));
        }
        let placed = self.decide(end).ok()?;
        if let Some(function) = function {
            self.findings.add(function, placed.0);
        }
        make_room(&mut self.known, HashMap::len).insert(context, placed);
        Some(placed)
    }

    /// A frame's function as other processes know it. `None` for code that anyone may call.
    fn file_function(&self, frame: &SampledFrame) -> Option<FileFunction> {
        let mapping = &self.unwinder.code.mappings[frame.mapping];
        let file = mapping
            .file
            .as_ref()
            .filter(|it| it.is_program || mapping.owner != CodeOwner::Shared)?;
        Some((file.version, frame.function?.wrapping_sub(mapping.bias())))
    }

    /// Whether the frames beyond the copy can be the callers of those in it. Another chain can have
    /// a return address at the very same place on the stack, so wherever MPI would have called the
    /// program, the call must be one that can reach a callback.
    fn is_chain_of_callers(&self, memory: &mut impl LiveMemory) -> bool {
        self.frames.array_windows().filter(|[_, caller]| caller.is_beyond_copy).all(
            |[callee, caller]| {
                let returns_to = caller.address.address();
                let is_callback = self.owner(caller) == CodeOwner::Mpi
                    && self.owner(callee) == CodeOwner::Program;
                !is_callback
                    || !self.internal_calls.contains(&returns_to)
                        && memory(returns_to.wrapping_sub(8))
                            .is_some_and(|code| !ends_in_direct_call(code))
            },
        )
    }

    fn is_in_shim(&self, frame: &SampledFrame) -> bool {
        let file = self.unwinder.code.mappings[frame.mapping].file.as_ref();
        file.is_some_and(|file| file.landmarks.kind == CodeKind::Shim)
    }

    /// The index of the outermost frame in an MPI function, and that function.
    fn outermost_call(&self) -> Option<(usize, Function)> {
        let code = &self.unwinder.code;
        self.frames.iter().enumerate().rev().find_map(|(nth, frame)| {
            // A function that the program does not import can be a part of one that is not counted.
            let looked_up = || {
                self.frames.get(nth + 1).filter(|caller| self.owner(caller) != CodeOwner::Mpi)?;
                code.starts.get(&frame.function?).copied()
            };
            Some((nth, code.function_at(frame.address.address_for_lookup()).or_else(looked_up)?))
        })
    }

    /// Remembers what the latest frames show, of which the first `inside` are in an MPI call.
    fn learn(&mut self, inside: usize) {
        let code = &self.unwinder.code;
        for (nth, frame) in self.frames.iter().enumerate() {
            let uses = &mut self.uses[frame.mapping];
            if nth >= inside {
                uses.outside = true;
                make_room(&mut self.program_functions, HashSet::len).extend(frame.function);
                continue;
            }
            uses.in_call = true;
            if nth > 0 && code.mappings[self.frames[nth - 1].mapping].owner != CodeOwner::Program {
                make_room(&mut self.internal_calls, HashSet::len).insert(frame.address.address());
            }
        }
    }

    /// A frame's owner by how its file was loaded, corrected by where samples have found that file.
    fn owner(&self, frame: &SampledFrame) -> CodeOwner {
        let MappingUse { in_call, outside } = self.uses[frame.mapping];
        match (self.unwinder.code.mappings[frame.mapping].owner, in_call, outside) {
            (CodeOwner::Unlinked, true, false) => CodeOwner::Mpi,
            (CodeOwner::Unlinked, true, true) => CodeOwner::Shared,
            (CodeOwner::Mpi, false, true) => CodeOwner::Unlinked,
            (owner, ..) => owner,
        }
    }

    fn outermost_frame(&self) -> Option<&SampledFrame> {
        self.frames.iter().rfind(|frame| self.owner(frame) != CodeOwner::Shared)
    }

    fn outermost_owner(&self) -> Option<CodeOwner> {
        self.outermost_frame().map(|frame| self.owner(frame))
    }

    /// The place of frames whose callers cannot be found.
    fn by_owner(&self) -> Option<StackPlace> {
        self.place_of(self.outermost_frame()?)
    }

    fn place_of(&self, frame: &SampledFrame) -> Option<StackPlace> {
        let file = self.unwinder.code.mappings[frame.mapping].file.as_ref();
        // Had MPI loaded a file with an unwind table, samples would find the file inside calls.
        let has_table = file.is_some_and(|file| file.unwinding.is_some());
        match self.owner(frame) {
            CodeOwner::Mpi => Some(StackPlace::Library),
            CodeOwner::Program => Some(StackPlace::Program),
            CodeOwner::Unlinked if has_table => Some(StackPlace::Program),
            CodeOwner::Unlinked | CodeOwner::Shared => None,
        }
    }

    /// The frames that were unwound by the frame pointer, for want of a table. That skips every
    /// caller which keeps no frame pointer. Stubs in shared code are left out: they have no frame.
    fn guessed(&self) -> impl Iterator<Item = &SampledFrame> {
        let inner = &self.frames[..self.frames.len().saturating_sub(1)];
        inner.iter().filter(|it| it.function.is_none() && self.owner(it) != CodeOwner::Shared)
    }

    fn may_have_skipped_mpi(&self) -> bool {
        self.guessed().any(|frame| self.place_of(frame) != Some(StackPlace::Program))
    }

    fn guessed_place(&self) -> StackPlace {
        let is_in_mpi = self.guessed().any(|frame| self.owner(frame) == CodeOwner::Mpi);
        if is_in_mpi { StackPlace::Library } else { StackPlace::Unknown }
    }
}

/// Empties a table that has reached [`MAX_LEARNED`].
fn make_room<T: Default>(table: &mut T, len: fn(&T) -> usize) -> &mut T {
    if len(table) >= MAX_LEARNED {
        *table = T::default();
    }
    table
}

/// Whether eight bytes of code end in a call to a fixed address: `call rel32`, or `bl`.
fn ends_in_direct_call(code: u64) -> bool {
    if cfg!(target_arch = "aarch64") {
        code >> 58 == 0b100101
    } else {
        code.to_le_bytes()[3] == 0xe8
    }
}
