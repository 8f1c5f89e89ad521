//! Decides which of the functions that a process can call get probes at all. Pure.

use crate::binary::ProbePlan;
use crate::probe::LinkKind;

/// With classic probes, a process that can call more functions than this gets the short list.
const MOST_CLASSIC_FUNCTIONS: usize = 64;
/// The most probes in one process. A classic one takes a descriptor.
const MOST_PROBES: usize = 16_384;
const MOST_CLASSIC_PROBES: usize = 1024;

pub(crate) struct Ration {
    is_classic: bool,
    probes_left: usize,
}

impl Ration {
    pub fn new(kind: LinkKind) -> Self {
        let is_classic = kind == LinkKind::Classic;
        Self { is_classic, probes_left: if is_classic { MOST_CLASSIC_PROBES } else { MOST_PROBES } }
    }

    /// Whether a function gets its probes, in a process that can call so many `functions`.
    pub fn grants(&mut self, plan: &ProbePlan, functions: usize) -> bool {
        let is_short = self.is_classic && functions > MOST_CLASSIC_FUNCTIONS;
        let left = self.probes_left.checked_sub(plan.sites.len() + plan.return_sites.len());
        let left = left.filter(|_| !is_short || plan.function.is_common());
        self.probes_left = left.unwrap_or(self.probes_left);
        left.is_some()
    }
}

#[cfg(test)]
mod tests {
    use lockstep_abi::Function;
    use lockstep_abi::probe::{FrameRule, ProbeSite, Role};

    use super::*;

    /// How many functions get probes, of the first so many, if each needs so many.
    fn granted(kind: LinkKind, functions: usize, sites: usize) -> usize {
        let frame = FrameRule { from_frame_pointer: false, offset: 1 };
        let site = ProbeSite { role: Role::Exit, frame, condition: None, stepped: false };
        let plan = |function| ProbePlan {
            function,
            sites: vec![(0, site); sites],
            pieces: Vec::new(),
            forwards: false,
            needs_return_sites: false,
            return_sites: Vec::new(),
        };
        let mut ration = Ration::new(kind);
        Function::all().take(functions).filter(|&it| ration.grants(&plan(it), functions)).count()
    }

    #[test]
    fn classic_probes_have_a_short_list() {
        let all = Function::all().count();
        let common = Function::all().filter(|function| function.is_common()).count();
        assert_eq!(granted(LinkKind::Multi, all, 8), all);
        assert_eq!(granted(LinkKind::Classic, 64, 8), 64);
        assert_eq!(granted(LinkKind::Classic, all, 8), common);
    }

    #[test]
    fn no_library_gets_probes_without_end() {
        assert_eq!(granted(LinkKind::Multi, 300, 256), 64);
        assert_eq!(granted(LinkKind::Classic, 64, 256), 4);
    }
}
