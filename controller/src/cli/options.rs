//! The options that commands share, checked as they are parsed.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use lockstep_observe::{Budget, ObserverConfig, RouteChoice, Scope};
use lockstep_sched::Policy;
pub use lockstep_text::units::slice;

/// How to observe jobs, and where the results go.
#[derive(clap::Args)]
pub struct Observing {
    /// How to see inside the job
    #[arg(long, value_enum, default_value = "auto", value_name = "HOW")]
    probe: Probe,
    /// The share of a rank's time that observing may take; `off` counts every call
    #[arg(long, default_value = "1%", value_name = "PERCENT|off")]
    budget: Budget,
    /// Write the report to this .html, .json or .pftrace (timeline) file; may be repeated
    #[arg(long, value_name = "FILE")]
    pub report: Vec<PathBuf>,
    /// Print the report on standard output, as one line, in place of the summary
    #[arg(long)]
    pub json: bool,
    /// Under sudo, run the job as root, and not as you
    #[arg(long)]
    pub as_root: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Probe {
    /// eBPF if it works, else the PMPI library
    Auto,
    /// Uprobes; nothing is loaded into the job
    Ebpf,
    /// A preloaded library; needs no privilege
    Pmpi,
}

impl Observing {
    /// `traces` says whether a timeline is wanted.
    pub fn config(&self, traces: bool) -> ObserverConfig {
        let route = match self.probe {
            Probe::Auto => RouteChoice::Auto,
            Probe::Ebpf => RouteChoice::Ebpf,
            Probe::Pmpi => RouteChoice::Pmpi,
        };
        let host = nix::unistd::gethostname().unwrap_or_else(|_| "localhost".into());
        let host = host.to_string_lossy().into_owned();
        ObserverConfig { scope: Scope::Launched, route, budget: self.budget, host, traces }
    }
}

pub fn policy() -> impl TypedValueParser<Value = Policy> {
    let values = Policy::ALL.map(|policy| {
        PossibleValue::new(policy.name()).help(match policy {
            Policy::Adaptive => "Slices, or sharing with waiting ranks parked where that is faster",
            Policy::Gang => "Take turns in fixed slices, all ranks of a job together",
            Policy::Serial => "One job after another",
            Policy::None => "All at once; the kernel decides",
        })
    });
    PossibleValuesParser::new(values).try_map(|name| {
        Policy::ALL.into_iter().find(|policy| policy.name() == name).ok_or("no such policy")
    })
}
