//! Selects which of the functions that a process can call get probes at all.

use lockstep_abi::Function;

/// Classic uprobes are slow to remove. A process that can call more functions than this gets them
/// only on the [common](Function::is_common) functions.
const MAX_CLASSIC_FUNCTIONS: usize = 64;
/// The most probes in one process.
const MAX_PROBES: usize = 16_384;
/// The limit is lower for classic uprobes, since each takes a descriptor.
const MAX_CLASSIC_PROBES: usize = 1024;
/// A new rank gets no classic uprobes while the node has this many. The kernel removes them one at
/// a time for the whole machine, each in tens of milliseconds.
pub(crate) const MAX_NODE_CLASSIC_PROBES: usize = 512;

pub(crate) struct ProbeSelection {
    is_classic: bool,
    probes_left: usize,
}

impl ProbeSelection {
    /// `is_classic` says that the kernel has no multi-uprobe links.
    pub fn new(is_classic: bool) -> Self {
        Self { is_classic, probes_left: if is_classic { MAX_CLASSIC_PROBES } else { MAX_PROBES } }
    }

    /// Whether to probe a function that needs this many `probes`, in a process that can call
    /// `callable` functions. If so, those probes count against the process's limit.
    pub fn select(&mut self, function: Function, probes: usize, callable: usize) -> bool {
        let is_short_list = self.is_classic && callable > MAX_CLASSIC_FUNCTIONS;
        let is_selected = probes <= self.probes_left && (!is_short_list || function.is_common());
        if is_selected {
            self.probes_left -= probes;
        }
        is_selected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MULTI: bool = false;
    const CLASSIC: bool = true;

    /// How many of the first `callable` functions are selected, if each needs this many `probes`.
    fn selected(is_classic: bool, callable: usize, probes: usize) -> usize {
        let mut selection = ProbeSelection::new(is_classic);
        Function::all().take(callable).filter(|&it| selection.select(it, probes, callable)).count()
    }

    #[test]
    fn classic_probes_have_a_short_list() {
        let all = Function::all().count();
        let common = Function::all().filter(|function| function.is_common()).count();
        assert_eq!(selected(MULTI, all, 8), all);
        assert_eq!(selected(CLASSIC, 64, 8), 64);
        assert_eq!(selected(CLASSIC, all, 8), common);
    }

    #[test]
    fn a_process_gets_a_limited_number_of_probes() {
        assert_eq!(selected(MULTI, 300, 256), 64);
        assert_eq!(selected(CLASSIC, 64, 256), 4);
    }
}
