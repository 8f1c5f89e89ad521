//! Builds a validated [`Topology`] from the entries that either format's parser has read.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;

use lockstep_text::{InputError, quote};

use super::graph::{Switch, SwitchId, Topology, TopologyKind};
use crate::hostlist::{self, natural_order};

/// The most levels of switches.
const MAX_LEVELS: usize = 64;
/// The most names that a file may list, counting repeats.
const MAX_LISTED: usize = 1 << 22;
/// The most bytes in those names.
const MAX_LISTED_BYTES: usize = 128 << 20;
/// The most steps taken to find which leaves are under which switch.
const MAX_PATHS: usize = 1 << 26;

/// The file and line of an entry, for error messages.
#[derive(Clone, Default)]
pub(super) struct SourceLine {
    pub file: Option<PathBuf>,
    pub line: usize,
}

impl SourceLine {
    pub fn error(&self, cause: impl Display) -> InputError {
        InputError { file: self.file.clone(), ..InputError::at(self.line, cause) }
    }
}

/// The nodes or switches directly beneath a switch, as a host list.
pub(super) enum Below<'a> {
    Nodes(&'a str),
    Switches(&'a str),
}

struct DraftSwitch {
    name: String,
    origin: SourceLine,
    nodes: Vec<String>,
    children: Vec<String>,
}

/// A file's switches, before their names are resolved.
#[derive(Default)]
pub(super) struct TopologyDraft {
    kind: Option<TopologyKind>,
    entries: Vec<DraftSwitch>,
    ids: HashMap<String, SwitchId>,
    listed: usize,
    listed_bytes: usize,
    block_sizes: Option<Vec<usize>>,
    warnings: Vec<String>,
}

impl TopologyDraft {
    pub fn declare(&mut self, kind: TopologyKind, origin: &SourceLine) -> Result<(), InputError> {
        if *self.kind.get_or_insert(kind) != kind {
            return Err(origin.error("one topology cannot mix switches, blocks, rings and toruses"));
        }
        Ok(())
    }

    pub fn add(&mut self, name: &str, below: Below, origin: SourceLine) -> Result<(), InputError> {
        const MAX_RING_NODES: usize = 16;
        hostlist::check_name(name).map_err(|error| origin.error(error))?;
        let (Below::Nodes(list) | Below::Switches(list)) = below;
        let names = hostlist::expand(list).map_err(|error| origin.error(error))?;
        self.listed += names.len() + 1;
        if self.listed > MAX_LISTED {
            return Err(origin.error(format!("the file lists more than {MAX_LISTED} names")));
        }
        self.listed_bytes += names.iter().map(String::len).sum::<usize>();
        if self.listed_bytes > MAX_LISTED_BYTES {
            let most = MAX_LISTED_BYTES >> 20;
            return Err(origin.error(format!("the file's names expand to more than {most} MiB")));
        }
        if self.kind == Some(TopologyKind::Ring) && names.len() > MAX_RING_NODES {
            return Err(origin.error(format!("ring {name} has more than {MAX_RING_NODES} nodes")));
        }
        let (nodes, children) = match below {
            Below::Nodes(_) => (names, Vec::new()),
            Below::Switches(_) if names.is_empty() => {
                return Err(origin.error(format!("{name} has an empty list of switches")));
            }
            Below::Switches(_) => (Vec::new(), names),
        };
        if let Some(first) = self.ids.insert(name.to_owned(), SwitchId(self.entries.len() as u32)) {
            let line = self.entries[first.index()].origin.line;
            return Err(origin.error(format!("{name} is already defined, on line {line}")));
        }
        self.entries.push(DraftSwitch { name: name.to_owned(), origin, nodes, children });
        Ok(())
    }

    pub fn set_block_sizes(&mut self, list: &str, origin: &SourceLine) -> Result<(), InputError> {
        let sizes: Result<Vec<usize>, _> =
            list.split(',').map(|size| size.trim().parse()).collect();
        let sizes =
            sizes.map_err(|_| origin.error(format!("{} is not a list of numbers", quote(list))))?;
        let doubles = |pair: &[usize]| {
            pair[1] > pair[0]
                && pair[1].is_multiple_of(pair[0])
                && (pair[1] / pair[0]).is_power_of_two()
        };
        if sizes.first().is_none_or(|&base| base == 0) || !sizes.windows(2).all(doubles) {
            let cause = "block sizes must be positive, each the one before times a power of two";
            return Err(origin.error(cause));
        }
        self.block_sizes = Some(sizes);
        Ok(())
    }

    pub fn build(mut self) -> Result<Topology, InputError> {
        let kind = self.kind.filter(|&kind| kind == TopologyKind::Flat || !self.entries.is_empty());
        let kind = kind.ok_or_else(|| InputError::new("no switch, block or ring is defined"))?;
        let mut switches = self.resolve()?;
        if kind == TopologyKind::Block {
            self.join_blocks(&mut switches);
        }
        self.set_levels(&mut switches)?;
        link(&mut switches)?;

        let mut listed: Vec<(String, SwitchId)> = Vec::new();
        for (id, entry) in (0..).map(SwitchId).zip(&mut self.entries) {
            listed.extend(entry.nodes.drain(..).map(|name| (name, id)));
        }
        listed.sort_by(|a, b| natural_order(&a.0, &b.0));
        listed.dedup();
        let (mut topology, mut shared) =
            (Topology::empty(kind, switches, self.warnings), Vec::new());
        for mentions in listed.chunk_by(|a, b| a.0 == b.0) {
            let (name, leaf) = &mentions[mentions.len() - 1];
            shared.extend((mentions.len() > 1).then_some(name));
            topology.add_node(name.clone(), *leaf);
        }
        topology.multi_leaf_nodes = shared.len();
        if !shared.is_empty() {
            let shared = hostlist::compress(&shared);
            topology
                .warnings
                .push(format!("on several leaves, and counted on the last only: {shared}"));
        }
        if let Some(odd) = topology.names.iter().find(|name| name.contains(is_mistyped)) {
            let warning = "is taken as one node's name; write lists as n[1-4],m1";
            topology.warnings.push(format!("{} {warning}", quote(odd)));
        }
        if matches!(kind, TopologyKind::Ring | TopologyKind::Torus3d) {
            let warning =
                "each ring or torus is taken as one leaf: distances within it are not used";
            topology.warnings.push(warning.to_owned());
        }
        Ok(topology)
    }

    fn resolve(&self) -> Result<Vec<Switch>, InputError> {
        let resolve = |entry: &DraftSwitch| {
            let find = |child: &String| {
                self.ids.get(child).copied().ok_or_else(|| {
                    entry
                        .origin
                        .error(format!("{} lists {child}, which is not defined", entry.name))
                })
            };
            let mut children = entry.children.iter().map(find).collect::<Result<Vec<_>, _>>()?;
            children.sort_unstable();
            children.dedup();
            Ok(Switch::unlinked(entry.name.clone(), children))
        };
        self.entries.iter().map(resolve).collect()
    }

    /// Adds a switch for each group of consecutive blocks, and one above them all. With no sizes
    /// given, every power of two is a size.
    fn join_blocks(&mut self, switches: &mut Vec<Switch>) {
        let mut factors = match &self.block_sizes {
            None => vec![2; MAX_LEVELS],
            Some(sizes) => {
                for small in self.entries.iter().filter(|block| block.nodes.len() < sizes[0]) {
                    let (name, base) = (&small.name, sizes[0]);
                    self.warnings.push(format!("block {name} has fewer than {base} nodes"));
                }
                sizes.windows(2).map(|pair| pair[1] / pair[0]).collect()
            }
        }
        .into_iter();
        let mut row: Vec<SwitchId> = (0..switches.len() as u32).map(SwitchId).collect();
        let mut span = 1_usize;
        while row.len() > 1 {
            let factor = factors.next().unwrap_or(row.len());
            span = span.saturating_mul(factor);
            let groups = row.chunks(factor).zip(self.entries.chunks(span));
            row = groups
                .map(|(children, blocks)| {
                    let name = format!("{}..{}", blocks[0].name, blocks[blocks.len() - 1].name);
                    switches.push(Switch {
                        implied: true,
                        ..Switch::unlinked(name, children.to_vec())
                    });
                    SwitchId(switches.len() as u32 - 1)
                })
                .collect();
        }
    }

    fn set_levels(&self, switches: &mut [Switch]) -> Result<(), InputError> {
        let mut known = vec![false; switches.len()];
        for start in 0..switches.len() {
            // A depth-first search from `start`: the switches on the current path, each with its
            // next child to visit.
            let mut path = vec![(start, 0)];
            while let Some((at, next)) = path.pop() {
                let Some(child) = switches[at].children.get(next).map(|child| child.index()) else {
                    let levels =
                        switches[at].children.iter().map(|c| switches[c.index()].level + 1);
                    switches[at].level = levels.max().unwrap_or(0);
                    known[at] = true;
                    continue;
                };
                path.push((at, next + 1));
                if known[child] {
                    continue;
                }
                if let Some(first) = path.iter().position(|&(above, _)| above == child) {
                    let cycle = path[first..].iter().map(|&(at, _)| at).chain([child]);
                    let names: Vec<&str> = cycle.map(|at| switches[at].name.as_str()).collect();
                    let cause = format!("the switches form a cycle: {}", names.join(" -> "));
                    return Err(self.entries[child].origin.error(cause));
                }
                if path.len() >= MAX_LEVELS {
                    return Err(too_deep());
                }
                path.push((child, 0));
            }
            if switches[start].level as usize >= MAX_LEVELS {
                return Err(too_deep());
            }
        }
        Ok(())
    }
}

/// Whether a character in a node's name suggests another tool's list syntax, or a typing error.
fn is_mistyped(c: char) -> bool {
    !c.is_ascii() || "'\"(){};".contains(c)
}

fn too_deep() -> InputError {
    InputError::new(format!("the switches form a cycle, or more than {MAX_LEVELS} levels"))
}

/// Fills in `parents`, `leaves` and `ancestors`.
fn link(switches: &mut [Switch]) -> Result<(), InputError> {
    let ids = (0..switches.len() as u32).map(SwitchId);
    for id in ids.clone() {
        for child in switches[id.index()].children.clone() {
            switches[child.index()].parents.push(id);
        }
    }
    let mut steps = 0;
    for leaf in ids {
        if switches[leaf.index()].level > 0 {
            continue;
        }
        let (mut ancestors, mut pending) = (Vec::new(), vec![leaf]);
        while let Some(id) = pending.pop() {
            let switch = &mut switches[id.index()];
            if switch.leaves.last() != Some(&leaf) {
                switch.leaves.push(leaf);
                ancestors.push((switch.level, id));
                pending.extend(&switch.parents);
                steps += switch.parents.len();
            }
        }
        if steps > MAX_PATHS {
            let cause = format!("there are more than {MAX_PATHS} links above the leaves, in sum");
            return Err(InputError::new(cause));
        }
        ancestors.sort_unstable();
        switches[leaf.index()].ancestors = ancestors;
    }
    Ok(())
}
