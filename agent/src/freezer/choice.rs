//! Which of the three freezers to use.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use lockstep_model::FreezerKind;

use crate::cgroup::CgroupVersion;

/// The cgroup version that a freezer needs.
pub(crate) const fn cgroup_version(kind: FreezerKind) -> Option<CgroupVersion> {
    match kind {
        FreezerKind::V2 => Some(CgroupVersion::V2),
        FreezerKind::V1 => Some(CgroupVersion::V1),
        FreezerKind::Signal => None,
    }
}

/// Which freezer to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreezerChoice {
    /// The first kind that works.
    Auto,
    /// This kind, or an error if it does not work.
    Only(FreezerKind),
}

impl FreezerChoice {
    /// The parser for `--freezer`.
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        let names = ["auto"].into_iter().chain(FreezerKind::ALL.map(FreezerKind::name));
        PossibleValuesParser::new(names).map(|name| {
            let kind = FreezerKind::ALL.into_iter().find(|kind| kind.name() == name);
            kind.map_or(Self::Auto, Self::Only)
        })
    }
}
