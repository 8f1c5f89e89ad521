//! Turns a blocked call's arguments into the ranks that it waits for.

use lockstep_abi::{Function, Items, MpiAbi, count_in};
use lockstep_model::inspection::{
    Collective, Communicator, PeerAndTag, RankInspection, Wait, WaitPeer,
};

use super::address_space::{AddressSpace, LoadedFile};
use super::dataflow::{self, Arguments};
use super::position::call_from;
use super::unwind::Stack;
use super::unwind_rules::StackFrame;
use crate::binary::{Communicators, Image, MpiGlobals};

/// The largest communicator whose members are listed. Every member lists them all, so the size of
/// the answer grows with the square of this.
const MAX_MEMBERS: usize = 512;

/// The positions, from 0, of the arguments that say what a call waits for. A tag follows its peer,
/// and a datatype follows its count.
#[derive(Clone, Copy, Default)]
struct WaitSignature {
    communicator: usize,
    to: Option<usize>,
    from: Option<usize>,
    root: Option<usize>,
    /// The counts. Empty if the call moves no data, and `None` if it takes an array of counts.
    counts: Option<&'static [usize]>,
}

impl WaitSignature {
    fn of(function: Function) -> Option<Self> {
        let among = |communicator, counts| Self { communicator, counts, ..Self::default() };
        Some(match function.stem() {
            "Send" | "Ssend" | "Bsend" | "Rsend" => Self { to: Some(3), ..among(5, Some(&[1])) },
            "Recv" => Self { from: Some(3), ..among(5, Some(&[1])) },
            "Probe" | "Mprobe" => Self { from: Some(0), ..among(2, Some(&[])) },
            "Sendrecv" => Self { to: Some(3), from: Some(8), ..among(10, Some(&[1, 6])) },
            "Sendrecv_replace" => Self { to: Some(3), from: Some(5), ..among(7, Some(&[1])) },
            "Bcast" => Self { root: Some(3), ..among(4, Some(&[1])) },
            "Reduce" => Self { root: Some(5), ..among(6, Some(&[2])) },
            "Gather" => Self { root: Some(6), ..among(7, Some(&[1])) },
            "Scatter" => Self { root: Some(6), ..among(7, Some(&[4])) },
            "Gatherv" | "Scatterv" => Self { root: Some(7), ..among(8, None) },
            "Allreduce" | "Scan" | "Exscan" | "Reduce_scatter_block" => among(5, Some(&[2])),
            "Reduce_scatter" => among(5, None),
            "Allgather" | "Alltoall" => among(6, Some(&[4])),
            "Allgatherv" => among(7, None),
            "Alltoallv" | "Alltoallw" => among(8, None),
            "Barrier" | "Comm_dup" | "Comm_dup_with_info" | "Comm_create" | "Comm_split"
            | "Comm_split_type" | "Cart_create" | "Cart_sub" | "Graph_create" => {
                among(0, Some(&[]))
            }
            _ => return None,
        })
    }

    /// Two bit masks of arguments: those wider than an `int`, and those to recover.
    fn masks(self, function: Function, abi: MpiAbi) -> (u16, u16) {
        let bits = |positions: &[usize]| positions.iter().fold(0_u16, |all, it| all | 1 << it);
        let counts = bits(self.counts.unwrap_or_default());
        let handles = counts << 1 | 1 << self.communicator;
        let peers = bits(self.to.as_slice()) | bits(self.from.as_slice());
        let wide = if abi == MpiAbi::Mpich { 0 } else { handles }
            | if function.is_large() { counts } else { 0 };
        (wide, counts | handles | peers | peers << 1 | bits(self.root.as_slice()))
    }
}

/// Recovers what a blocked call waits for, from several stack samples of that one call.
pub(super) fn recover<'a>(
    space: &AddressSpace,
    function: Function,
    stacks: impl IntoIterator<Item = &'a Stack>,
    inspection: &RankInspection,
) -> Option<Wait> {
    let signature = WaitSignature::of(function)?;
    // Under a PMPI tool the function is on the stack twice. The innermost frame is MPI's own.
    let calls = |stack: &'a Stack| {
        let call = move |caller| Some((stack, caller, call_from(space, stack, caller)?));
        (1..stack.frames.len()).filter_map(call).find(|(.., (called, _))| *called == function)
    };
    let (stack, caller, (_, entry)) =
        stacks.into_iter().filter_map(calls).max_by_key(|&(_, caller, _)| caller)?;
    let mut candidates = space.module(entry).into_iter().chain(space.open_mpi_backend());
    let (library, globals) = candidates.find_map(|it| Some((it, globals_of(it)?)))?;
    let abi = globals.abi;
    let (wide, wanted) = signature.masks(function, abi);
    let mut arguments = dataflow::arguments(space, entry, &stack.frames[1..caller], wide, wanted);
    let StackFrame { resume, inside, .. } = stack.frames[caller];
    // Use the caller's constant arguments only if it called MPI directly. After a tail call they
    // were the arguments of another function.
    if dataflow::callee(space, resume) == Some(entry)
        && let Some((start, _)) = space.module(inside).and_then(|it| it.function_at(inside))
    {
        let constants = dataflow::constants(space, start, resume, wide);
        for (value, constant) in arguments.iter_mut().zip(constants) {
            *value = constant.or(*value);
        }
    }
    let communicator = arguments[signature.communicator]
        .map_or(Communicator::Unknown, |handle| identify(space, library, &globals, handle));
    let size = |&count: &usize| {
        let (count, datatype) = (arguments[count]?, arguments[count + 1]?);
        let items = Items { count: count_in(count, function.is_large())?, datatype };
        items.bytes(|datatype| abi.size(datatype, |address| space.word(address)))
    };
    let envelope = |at| envelope(&arguments, at, abi, &communicator, inspection.world_size);
    let collective =
        if function.synchronises() { Collective::Synchronising } else { Collective::Loose };
    Some(Wait {
        to: signature.to.and_then(envelope),
        from: signature.from.and_then(envelope),
        collective: signature.to.or(signature.from).is_none().then_some(collective),
        root: signature.root.and_then(|at| natural(arguments[at]?)),
        bytes: signature.counts.and_then(|counts| {
            counts.iter().map(size).try_fold(0, |most, bytes| Some(bytes?.max(most)))
        }),
        communicator: summarise(&communicator, inspection),
    })
}

fn summarise(communicator: &Communicator, inspection: &RankInspection) -> Communicator {
    let Communicator::Members(members) = communicator else { return communicator.clone() };
    let mut members = members.clone();
    members.sort_unstable();
    // A list without this rank is an intercommunicator's remote group, which is only half of its
    // members.
    match members.len() {
        _ if !members.contains(&inspection.rank) => Communicator::Unknown,
        size if Some(size as u32) == inspection.world_size => Communicator::Everyone,
        size if size <= MAX_MEMBERS => Communicator::Members(members),
        _ => Communicator::Unknown,
    }
}

/// The library's globals, as addresses in the process. `None` if its ABI is not recognised.
fn globals_of(library: &LoadedFile) -> Option<MpiGlobals> {
    let image = Image::parse(&library.tables.binary.file).ok()?;
    let globals = MpiGlobals::find(&image, |name| library.tables.names.address_of(name));
    (globals.abi != MpiAbi::Unknown).then(|| globals.moved(library.bias))
}

fn identify(
    space: &AddressSpace,
    library: &LoadedFile,
    globals: &MpiGlobals,
    handle: u64,
) -> Communicator {
    let is_world = match globals.abi.predefined_communicators() {
        Some([world, _]) => handle == world,
        // A copy relocation moves the object into a program that refers to it.
        None => [space.program(), Some(library)]
            .iter()
            .flatten()
            .any(|module| module.address_of("ompi_mpi_comm_world") == Some(handle)),
    };
    if is_world {
        return Communicator::World;
    }
    let members = Communicators::discover(space.pid, globals).world_ranks(handle);
    members.map_or(Communicator::Unknown, Communicator::Members)
}

/// The value as a rank or a tag. `None` for MPI's negative constants, such as `MPI_ANY_TAG`.
fn natural(value: u64) -> Option<u32> {
    u32::try_from(value as i32).ok()
}

/// The peer at position `at` and the tag after it. `None` for `MPI_PROC_NULL`, which is never
/// waited for.
fn envelope(
    arguments: &Arguments,
    at: usize,
    abi: MpiAbi,
    communicator: &Communicator,
    world_size: Option<u32>,
) -> Option<PeerAndTag> {
    let any_source = if abi == MpiAbi::Mpich { -2 } else { -1 };
    let translate = |rank: u32| match communicator {
        Communicator::World => {
            world_size.is_none_or(|size| rank < size).then_some(WaitPeer::Rank(rank))
        }
        Communicator::Members(members) => members.get(rank as usize).copied().map(WaitPeer::Rank),
        Communicator::Everyone | Communicator::Unknown => Some(WaitPeer::Untranslated(rank)),
    };
    let peer = match arguments[at] {
        Some(value) if Some(value as i32) == abi.proc_null() => return None,
        Some(value) if value as i32 == any_source => WaitPeer::Any,
        value => value.and_then(natural).and_then(translate).unwrap_or(WaitPeer::Unknown),
    };
    Some(PeerAndTag { peer, tag: arguments[at + 1].and_then(natural) })
}
