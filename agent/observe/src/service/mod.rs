//! Joins the stages, on the observer's own thread.
//!
//! [`observer`] is the handle that callers hold, and [`event_loop`] is the thread behind it. The
//! thread owns all state and never blocks: anything that reads a user's files or changes probes
//! runs on one of the [`workers`], and its result comes back as a [`message`].
//!
//! A process is found by [`scans`] or connects through the shim ([`inputs`]), and enters the
//! [`process_table`]. From then on [`rank`] feeds its account, [`sampling`] runs its sampler, and
//! [`probe_control`] keeps its probes within the budget. [`probing`] changes the links of all ranks.

mod alarm;
mod api;
mod diagnosis;
mod event_loop;
mod inputs;
mod message;
mod mmap_input;
mod observer;
mod probe_control;
mod probe_windows;
mod probing;
mod process;
mod process_table;
mod quiet;
mod quota;
mod rank;
mod resolver;
mod sampling;
mod scans;
mod shared_links;
mod sources;
mod stalls;
mod symbolize;
mod symbolize_queue;
mod ticks;
mod workers;

pub use self::api::{
    ObserverConfig, ObserverError, ObserverSnapshot, RankStage, RouteChoice, StageChange,
};
pub use self::diagnosis::{HostCheck, HostDiagnosis, check_priority, diagnose};
pub use self::observer::Observer;
pub(crate) use self::rank::ObservedRank;
pub(crate) use self::symbolize::UnnamedSites;
