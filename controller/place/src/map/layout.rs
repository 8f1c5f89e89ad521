//! The layout of a host: boards, sockets, NUMA nodes and cores.

use std::ops::Range;
use std::sync::Arc;

use lockstep_model::Level;

/// The most cores of one host.
pub(super) const MAX_CORES: u32 = 1 << 14;

/// One core. Its numbers count from 0 across the host, in hwloc's logical order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostCore {
    /// The core's logical number.
    pub index: u32,
    /// The number of the core's board.
    pub board: u32,
    /// The number of the core's socket.
    pub socket: u32,
    /// The number of the core's NUMA node.
    pub numa: u32,
    /// The kernel's CPU numbers for the core's hardware threads.
    pub cpus: Vec<usize>,
}

impl HostCore {
    /// The number of the domain of this level that holds the core.
    pub(super) fn domain(&self, level: Level) -> u32 {
        match level {
            Level::Node => 0,
            Level::Board => self.board,
            Level::Socket => self.socket,
            Level::Numa => self.numa,
            Level::Core => self.index,
        }
    }
}

/// A host's layout as a user describes it. A count that is left out comes from a default layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct HostShape {
    /// Boards in the host.
    pub boards: Option<u32>,
    /// Sockets on a board.
    pub sockets: Option<u32>,
    /// NUMA nodes in a socket.
    pub numa: Option<u32>,
    /// Cores in a socket.
    pub cores: Option<u32>,
}

/// The cores of a host that ranks may use, of which there is at least one. Clones share them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostLayout {
    cores: Arc<[HostCore]>,
    is_whole: bool,
}

/// A host of one core.
impl Default for HostLayout {
    fn default() -> Self {
        let core = HostCore { index: 0, board: 0, socket: 0, numa: 0, cpus: vec![0] };
        Self { cores: [core].into(), is_whole: true }
    }
}

impl HostLayout {
    /// Some or all of a host's cores; `None` if there are none.
    pub fn new(cores: impl IntoIterator<Item = HostCore>) -> Option<Self> {
        let mut cores: Vec<HostCore> = cores.into_iter().collect();
        cores.sort_by_key(|core| core.index);
        let is_whole = cores.last()?.index as usize + 1 == cores.len();
        Some(Self { cores: cores.into(), is_whole })
    }

    /// A uniform host of this shape. Counts that `shape` leaves out are taken from `self`.
    ///
    /// The hardware threads of such a host are unknown, so its CPU numbers are assumed to equal its
    /// logical core numbers.
    pub fn reshaped(&self, shape: HostShape) -> Result<Self, String> {
        if shape == HostShape::default() {
            return Ok(self.clone());
        }
        let count = |level| self.domains(level).len() as u32;
        let each = |inner, outer| (count(inner) / count(outer)).max(1);
        let boards = shape.boards.unwrap_or(count(Level::Board));
        let sockets = shape.sockets.unwrap_or(each(Level::Socket, Level::Board));
        let cores = shape.cores.unwrap_or(each(Level::Core, Level::Socket));
        // A socket with a different core count is a different processor, whose NUMA layout is
        // unknown.
        let usual_numa = if shape.cores.is_some() { 1 } else { each(Level::Numa, Level::Socket) };
        let numa = shape.numa.unwrap_or(usual_numa);
        let total = boards.saturating_mul(sockets).saturating_mul(cores);
        if !(1..=MAX_CORES).contains(&total) {
            return Err(format!("a host has from 1 to {MAX_CORES} cores"));
        }
        if !(1..=cores).contains(&numa) {
            return Err(format!("a socket of {cores} cores cannot have {numa} NUMA nodes"));
        }
        let core = |index: u32| HostCore {
            index,
            board: index / (sockets * cores),
            socket: index / cores,
            numa: index * numa / cores,
            cpus: vec![index as usize],
        };
        Ok(Self { cores: (0..total).map(core).collect(), is_whole: true })
    }

    /// The cores, in logical order.
    pub fn cores(&self) -> &[HostCore] {
        &self.cores
    }

    /// Whether each core's index in this layout equals its logical number.
    pub(super) fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// The range of core indices of each domain at `level`.
    pub(super) fn domains(&self, level: Level) -> Vec<Range<usize>> {
        let mut end = 0;
        let places = |domain: &[HostCore]| {
            end += domain.len();
            end - domain.len()..end
        };
        self.cores.chunk_by(|a, b| a.domain(level) == b.domain(level)).map(places).collect()
    }

    /// Widens a range of core indices to whole domains at `level`.
    pub(super) fn widen(&self, places: Range<usize>, level: Level) -> Range<usize> {
        let [first, last] = [places.start, places.end - 1].map(|at| self.cores[at].domain(level));
        let before = self.cores[..places.start].iter().rev();
        let after = self.cores[places.end..].iter();
        places.start - before.take_while(|core| core.domain(level) == first).count()
            ..places.end + after.take_while(|core| core.domain(level) == last).count()
    }
}

/// Writes ascending numbers as `0-3,8`.
pub fn number_list(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers: Vec<u32> = numbers.into_iter().collect();
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
