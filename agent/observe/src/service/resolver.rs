//! Learns what can be learnt only while a rank lives: how its library keeps communicators, and
//! which files its call sites are in. The reading is handed back as a task for a worker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lockstep_abi::communicator::CommMember;
use lockstep_abi::{Addressee, CallSiteKey, Function, FunctionSet};
use lockstep_model::CallSite;
use lockstep_sys::clock::monotonic_ns;

use crate::account::detail::{MAX_KEYS, SiteSums, UnnamedSites};
use crate::account::thread::ThreadAccount;
use crate::account::traffic;
use crate::binary::mapping::Mapping;
use crate::binary::{Binary, Communicators, MpiGlobals};
use crate::counters::clock::Source;
use crate::probe::RankLease;

/// The most files that are held open for one rank.
const MAX_BINARIES: usize = 8;
/// The most tasks for one rank. A program that generates code could ask for one at every tick.
const MAX_TASKS: u32 = 32;
/// A look reads every thread's tables, so a storm of threads must not cause one for each.
const PAUSE_NS: u64 = 50_000_000;

/// A communicator and a rank in it.
type Early = (u64, u16);

#[derive(Default)]
pub(crate) struct Inspection {
    /// Set on the eBPF route.
    pub globals: Option<MpiGlobals>,
    /// The receivers of messages that were sent before the probes knew the layout.
    early: BTreeMap<Early, Option<u32>>,
    binaries: Vec<(Mapping, Arc<Binary>)>,
    /// Call sites that were looked for and are in none of them.
    strays: BTreeSet<u64>,
    tasks: u32,
    is_busy: bool,
    /// When the last look was, and whether the rank had finished by then.
    looked: Option<(u64, bool)>,
}

pub(crate) struct Inspected {
    early: Vec<(Early, Option<u32>)>,
    binaries: Vec<(Mapping, Arc<Binary>)>,
    sought: BTreeSet<u64>,
}

impl Inspection {
    /// Whether to look now. A rank that has just finished is looked at before it goes.
    pub fn is_due(&mut self, has_finished: bool) -> bool {
        let now = monotonic_ns();
        let is_due =
            self.looked.is_none_or(|(at, had)| now - at >= PAUSE_NS || had != has_finished);
        if is_due {
            self.looked = Some((now, has_finished));
        }
        is_due
    }

    /// The task that looks up what is new, if anything is and none is running.
    pub fn task(
        &mut self,
        pid: u32,
        source: &Source,
        accounts: &BTreeMap<u32, ThreadAccount>,
        unprobed: FunctionSet,
    ) -> Option<impl FnOnce() -> Inspected + Send + use<>> {
        if self.is_busy || self.tasks >= MAX_TASKS {
            return None;
        }
        let (early, sought) = self.unknown(source, accounts);
        let is_first = self.tasks == 0;
        if !is_first && early.is_empty() && sought.is_empty() {
            return None;
        }
        (self.tasks, self.is_busy) = (self.tasks + 1, true);
        let probed = match (source, &self.globals) {
            (Source::Probes(lease), Some(globals)) if is_first || !early.is_empty() => {
                Some((Arc::clone(lease), globals.clone()))
            }
            _ => None,
        };
        let room = MAX_BINARIES - self.binaries.len();
        Some(move || {
            let mut ranks = BTreeMap::new();
            if let Some((lease, globals)) = probed {
                let communicators = Communicators::discover(pid, &globals);
                if is_first {
                    communicators.publish(&lease.slot.layout);
                }
                ranks = translate(&communicators, &early, &lease, unprobed);
            }
            Inspected {
                early: early.into_iter().map(|it| (it, ranks.get(&it).copied())).collect(),
                binaries: open(pid, &sought, is_first, room),
                sought,
            }
        })
    }

    fn unknown(
        &self,
        source: &Source,
        accounts: &BTreeMap<u32, ThreadAccount>,
    ) -> (BTreeSet<Early>, BTreeSet<u64>) {
        let (mut early, mut sought) = (BTreeSet::new(), BTreeSet::new());
        let mut seek = |CallSiteKey { address, .. }| {
            if self.binary(address).is_none() && !self.strays.contains(&address) {
                sought.insert(address);
            }
        };
        source.each_thread(|thread| {
            let ended = thread.block.sites.rows().filter_map(|row| CallSiteKey::from_key(row.key));
            ended.chain(SiteSums::current(thread.block)).for_each(&mut seek);
            for row in thread.probed.iter().flat_map(|_| thread.block.messages.rows()) {
                if let Addressee::Early(handle, rank) = Addressee::from_key(row.key)
                    && !self.early.contains_key(&(handle, rank))
                {
                    early.insert((handle, rank));
                }
            }
        });
        accounts.values().flat_map(|account| account.sampled_sites.keys().copied()).for_each(seek);
        (early, sought)
    }

    pub fn on_inspected(&mut self, inspected: Inspected) {
        (self.is_busy, self.looked) = (false, None);
        self.early.extend(inspected.early);
        self.binaries.extend(inspected.binaries);
        let strays = inspected.sought.into_iter().filter(|&it| self.binary(it).is_none());
        let strays: Vec<u64> = strays.take(MAX_KEYS).collect();
        self.strays.extend(strays);
    }

    fn binary(&self, address: u64) -> Option<&(Mapping, Arc<Binary>)> {
        self.binaries.iter().find(|(_, binary)| binary.addresses.contains(&address))
    }

    /// `own` is the process's world rank.
    pub fn world_rank(&self, addressee: Addressee, own: Option<u32>) -> Option<u32> {
        match addressee {
            Addressee::Known(peer, _) => traffic::world_rank(peer, own),
            Addressee::Early(handle, rank) => *self.early.get(&(handle, rank))?,
        }
    }

    /// Turns the address of a site into a file and an offset, and notes that it wants a name.
    pub fn place(&self, pid: u32, site: &mut CallSite, unnamed: &mut UnnamedSites) {
        if let Some((mapping, binary)) = self.binary(site.offset) {
            site.object = Some(binary.name.clone());
            site.offset = site.offset.wrapping_sub(binary.bias);
            unnamed.add(mapping, binary, pid, site.offset);
        }
    }
}

/// A handle can be used again, so these hold only if no communicator had been freed by their end.
fn translate(
    communicators: &Communicators,
    early: &BTreeSet<Early>,
    lease: &RankLease,
    unprobed: FunctionSet,
) -> BTreeMap<Early, u32> {
    let member = |&(handle, rank): &Early| match communicators.member(handle, rank.into())? {
        CommMember::World(world) => Some(((handle, rank), world)),
        CommMember::Beyond => None,
    };
    let ranks = early.iter().filter_map(member).collect();
    let frees = ["Comm_free", "Comm_disconnect", "Session_finalize"];
    let may_have_freed = frees.into_iter().filter_map(Function::from_stem).any(|function| {
        unprobed.contains(function) || lease.slot.meter.spent_ns[function.index()].get() != 0
    });
    if may_have_freed || lease.slot.block.finished_at.get() != 0 { BTreeMap::new() } else { ranks }
}

/// Opens the files that hold these addresses. The program itself is opened before any call is seen,
/// since it can be gone by the next look.
fn open(
    pid: u32,
    addresses: &BTreeSet<u64>,
    with_program: bool,
    room: usize,
) -> Vec<(Mapping, Arc<Binary>)> {
    if addresses.is_empty() && !with_program {
        return Vec::new();
    }
    let program = with_program.then(|| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
    let program = program.flatten().and_then(|path| Some(path.file_name()?.to_owned()));
    let is_wanted = |mapping: &Mapping| {
        addresses.range(mapping.addresses.clone()).next().is_some()
            || program.as_ref().is_some_and(|name| name.to_string_lossy() == mapping.name)
    };
    let mappings = Mapping::all(pid).unwrap_or_default().into_iter().filter(is_wanted);
    let open = |mapping| Binary::open(pid, &mapping).ok().map(|it| (mapping, Arc::new(it)));
    mappings.filter_map(open).take(room).collect()
}
