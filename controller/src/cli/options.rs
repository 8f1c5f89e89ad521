//! The options that commands share, checked as they are parsed.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use lockstep_observe::{Budget, Config, RouteChoice, Scope};
use lockstep_sched::Policy;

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
    pub fn config(&self, traces: bool) -> Config {
        let route = match self.probe {
            Probe::Auto => RouteChoice::Auto,
            Probe::Ebpf => RouteChoice::Ebpf,
            Probe::Pmpi => RouteChoice::Pmpi,
        };
        let host = nix::unistd::gethostname().unwrap_or_else(|_| "localhost".into());
        let host = host.to_string_lossy().into_owned();
        Config { scope: Scope::Launched, route, budget: self.budget, host, traces }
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

/// A positive span of time. A bare number is milliseconds.
pub fn slice(text: &str) -> Result<Duration, &'static str> {
    const UNITS: [(&str, f64); 5] = [("us", 1e6), ("µs", 1e6), ("ms", 1e3), ("s", 1.0), ("", 1e3)];
    (UNITS.iter())
        .find_map(|(unit, in_a_second)| {
            let number: f64 = text.trim().strip_suffix(unit)?.trim_end().parse().ok()?;
            Duration::try_from_secs_f64(number / in_a_second).ok()
        })
        .filter(|slice| !slice.is_zero())
        .ok_or("expected a time above zero, such as 100ms or 1.5s; a bare number is milliseconds")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_has_a_unit_or_is_milliseconds() {
        for text in ["250", "250ms", "0.25s", "250000us", " 250 ms"] {
            assert_eq!(slice(text), Ok(Duration::from_millis(250)), "{text}");
        }
    }

    #[test]
    fn nonsense_is_not_a_slice() {
        for text in ["", "ms", "0", "-5", "nan", "inf", "1e99s", "5m", "fast"] {
            assert!(slice(text).is_err(), "{text}");
        }
    }
}
