//! Loads the BPF object and owns its maps.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use aya::maps::{Array, Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use aya_obj::generated::{bpf_attach_type, bpf_prog_type};
use aya_obj::{EbpfSectionKind, Object};
use bytes::Buf;
use lockstep_abi::probe::{Cookie, EventKind, Loss, ProbeEvent};

use super::calibrate::{HitCosts, calibrate};
use super::links::{LinkKind, Linker};
use super::slots::{RankLease, SlotPool};
use super::wakeup::WakeupRing;
use super::watchdog::LinkWatchdog;
use crate::bpf;

const OBJECT: &[u8] = cfg_select! {
    target_arch = "aarch64" => aya::include_bytes_aligned!("../../../../ebpf/objects/lockstep-aarch64.bpf.o"),
    _ => aya::include_bytes_aligned!("../../../../ebpf/objects/lockstep-x86_64.bpf.o"),
};

/// Sizes the map of persistent requests. With four rank slots for each CPU, this gives 128 requests
/// for each CPU.
const REQUESTS_PER_RANK_SLOT: u32 = 32;

/// The loaded programs with their maps.
pub(crate) struct BpfPrograms {
    pub linker: Arc<Linker>,
    pub costs: HitCosts,
    /// How many ranks can be probed at once.
    pub capacity: u32,
    /// Why multi-uprobe links are not used, if they are not.
    pub without_multi: Option<io::Error>,
    slots: Arc<SlotPool>,
    /// The ring of ordinary events, and the ring of alarms.
    events: [RingBuf<MapData>; 2],
    watchdog: Arc<LinkWatchdog>,
    losses: Array<MapData, u64>,
    /// Reads what the programs log: the first loss of each cause.
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    _tracepoints: [OwnedFd; 2],
    /// Kept open because the kernel empties a program array when its last descriptor is closed.
    _on_starts: MapData,
}

impl BpfPrograms {
    /// Loads the programs, with multi-uprobe links if they work here. `traces` makes room for a
    /// timeline, which takes 64 KiB for each thread.
    pub fn load(traces: bool) -> io::Result<Self> {
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        let capacity = (4 * cpus).clamp(512, Cookie::MAX_RANKS);
        let threads = (8 * cpus).max(384);

        let mut object = Object::parse(OBJECT).map_err(io::Error::other)?;
        let mut maps = create_maps(&mut object, capacity, threads, traces)?;
        let descriptors: HashMap<_, _> =
            maps.iter().map(|(name, map)| (name.clone(), descriptor(map))).collect();
        let mut take = |name: &str| {
            maps.remove(name).ok_or_else(|| io::Error::other(format!("no map {name}")))
        };
        let ring = |map| RingBuf::try_from(Map::RingBuf(map)).map_err(io::Error::other);
        let hash_map = |map| Map::HashMap(map).try_into().map_err(io::Error::other);
        let slots = SlotPool::new(
            (take("RANK_SLOTS")?, capacity),
            (take("THREAD_SLOTS")?, threads),
            traces.then(|| take("SPANS")).transpose()?,
            Map::Queue(take("THREAD_FREE")?).try_into().map_err(io::Error::other)?,
            [hash_map(take("THREAD_BY_TID")?)?, hash_map(take("RANK_BY_PID")?)?],
            WakeupRing::new(ring(take("WAKEUPS")?)?)?,
        )?;
        let events = [ring(take("EVENTS")?)?, ring(take("ALARMS")?)?];
        let watchdog = Arc::new(LinkWatchdog::spawn(events[1].as_fd())?);
        let losses = Map::Array(take("LOSSES")?).try_into().map_err(io::Error::other)?;

        let try_links = |kind, attach_type| {
            // A program array accepts only the attach type of the first program that used it, so
            // each attempt needs a new array.
            let on_starts = create_map("ON_STARTS", &object.maps["ON_STARTS"])?;
            let mut descriptors = descriptors.clone();
            descriptors.insert("ON_STARTS".into(), descriptor(&on_starts));
            let object = relocated(&object, &descriptors)?;
            let load = |name| load(&object, name, bpf_prog_type::BPF_PROG_TYPE_KPROBE, attach_type);
            let linker = Linker::new(kind, load("on_site")?, Arc::clone(&watchdog));
            let costs = calibrate(&linker, slots.lease()?)?;
            bpf::set_program(on_starts.fd().as_fd(), load("on_starts")?.as_fd())?;
            io::Result::Ok((linker, costs, on_starts))
        };
        let ((linker, costs, on_starts), without_multi) =
            match try_links(LinkKind::Multi, Some(bpf_attach_type::BPF_TRACE_UPROBE_MULTI)) {
                Ok(multi) => (multi, None),
                Err(error) => (try_links(LinkKind::Classic, None)?, Some(error)),
            };
        let object = relocated(&object, &descriptors)?;
        let trace = |name, tracepoint| {
            let program = load(&object, name, bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT, None)?;
            bpf::attach_tracepoint(program.as_fd(), tracepoint)
        };
        Ok(Self {
            logger: open_log(&linker),
            _tracepoints: [
                trace("on_thread_exit", c"sched_process_exit")?,
                trace("on_signal", c"signal_generate")?,
            ],
            _on_starts: on_starts,
            linker,
            costs,
            capacity,
            without_multi,
            slots,
            events,
            watchdog,
            losses,
        })
    }

    pub fn lease(&self) -> io::Result<Arc<RankLease>> {
        self.slots.lease()
    }

    /// The ring buffers of events and of log records, and the watchdog's socket. When any is readable, call
    /// [`take_events`](Self::take_events).
    pub fn ring_fds(&self) -> io::Result<Vec<OwnedFd>> {
        let log = self.logger.as_ref().map(AsFd::as_fd);
        let rings = self.events.iter().map(AsFd::as_fd).chain(log);
        rings.chain([self.watchdog.as_fd()]).map(|fd| fd.try_clone_to_owned()).collect()
    }

    /// Takes the waiting events, and passes the programs' log records on to our log. On return, new
    /// threads have been added to their ranks' leases.
    pub fn take_events(&mut self) -> Vec<(EventKind, ProbeEvent)> {
        let mut events = Vec::new();
        let next = |ring: &mut RingBuf<MapData>| {
            let record = ring.next()?;
            let mut bytes = &*record;
            Some([(); 4].map(|()| bytes.try_get_u32_ne().unwrap_or(u32::MAX)))
        };
        while let Some([what, rank, thread, tid]) = self.events.iter_mut().find_map(next) {
            let Some(&kind) = EventKind::ALL.get(what as usize) else { continue };
            let event = ProbeEvent { what, rank, thread, tid };
            if kind == EventKind::ThreadStarted
                && let Err(error) = self.slots.adopt_thread(&event)
            {
                tracing::warn!("cannot read the calls of thread {tid}: {error}");
            }
            events.push((kind, event));
        }
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        events
    }

    pub fn lost(&self, cause: Loss) -> u64 {
        self.losses.get(&(cause as u32), 0).unwrap_or(0)
    }
}

/// All the programs share one log ring. Observing works without it, and losses are still counted.
fn open_log(linker: &Linker) -> Option<EbpfLogger<&'static dyn log::Log>> {
    EbpfLogger::init_from_id(linker.program_id()?)
        .inspect_err(|error| tracing::warn!("cannot read the BPF programs' log: {error}"))
        .ok()
}

/// Gives the object's maps their sizes, and creates them.
fn create_maps(
    object: &mut Object,
    ranks: u32,
    threads: u32,
    traces: bool,
) -> io::Result<HashMap<String, MapData>> {
    let mut maps = HashMap::new();
    for (name, definition) in &mut object.maps {
        if name.starts_with("RANK_") {
            definition.set_max_entries(ranks);
        } else if name == "REQUESTS" {
            definition.set_max_entries(REQUESTS_PER_RANK_SLOT * ranks);
        } else if name.starts_with("THREAD_") || name == "SPANS" && traces {
            definition.set_max_entries(threads);
        }
        maps.insert(name.clone(), create_map(name, definition)?);
    }
    Ok(maps)
}

fn create_map(name: &str, definition: &aya_obj::Map) -> io::Result<MapData> {
    let map = MapData::create(definition.clone(), name, None).map_err(|error| match error {
        aya::maps::MapError::CreateError { io_error, .. } => io_error,
        other => io::Error::other(other),
    })?;
    if definition.section_kind() == EbpfSectionKind::Rodata {
        bpf::fill_constants(map.fd().as_fd(), definition.data())?;
    }
    Ok(map)
}

fn descriptor(map: &MapData) -> RawFd {
    map.fd().as_fd().as_raw_fd()
}

/// A copy of the object whose programs refer to the maps with these descriptors.
fn relocated(object: &Object, descriptors: &HashMap<String, RawFd>) -> io::Result<Object> {
    let mut copy = object.clone();
    let sections: HashSet<usize> = object.functions.keys().map(|&(section, _)| section).collect();
    let maps = object.maps.iter().map(|(name, map)| (name.as_str(), descriptors[name], map));
    copy.relocate_maps(maps, &sections).map_err(io::Error::other)?;
    copy.relocate_calls(&sections).map_err(io::Error::other)?;
    Ok(copy)
}

fn load(
    object: &Object,
    name: &str,
    program_type: bpf_prog_type,
    attach_type: Option<bpf_attach_type>,
) -> io::Result<OwnedFd> {
    let missing = || io::Error::other(format!("no program {name}"));
    let program = object.programs.get(name).ok_or_else(missing)?;
    let function = object.functions.get(&program.function_key()).ok_or_else(missing)?;
    bpf::load_program(
        &format!("lockstep_{name}"),
        program_type,
        attach_type,
        &function.instructions,
        &program.license,
    )
}
