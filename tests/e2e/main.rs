//! Lockstep against real MPI programs, probes and cgroups. `tests/README.md` says how to run it.

mod agent;
mod applications;
mod budget;
mod bytes;
mod chaos;
mod cluster;
mod collector;
mod config;
mod core_time;
mod corun;
mod counts;
mod degraded;
mod detail;
mod farm;
mod faults;
mod field;
mod hangs;
mod harmless;
mod inputs;
mod kinds;
mod links;
mod manual;
mod mapping;
mod operations;
mod pilot;
mod placement;
mod queue;
mod reports;
mod run;
mod sampler;
mod scancel;
mod scavenging;
mod sharing;
mod shim;
mod slurm;
mod soak;
mod sudo;
mod timelines;
mod top;
mod unseen;
mod users;
mod why;

use std::process::ExitCode;

use lockstep_tests::Suite;

fn main() -> ExitCode {
    Suite::default()
        .topic("counts", counts::register)
        .topic("bytes", bytes::register)
        .topic("run", run::register)
        .topic("sudo", sudo::register)
        .topic("unseen", unseen::register)
        .topic("operations", operations::register)
        .topic("reports", reports::register)
        .topic("agent", agent::register)
        .topic("budget", budget::register)
        .topic("sampler", sampler::register)
        .topic("core_time", core_time::register)
        .topic("links", links::register)
        .topic("detail", detail::register)
        .topic("timelines", timelines::register)
        .topic("kinds", kinds::register)
        .topic("harmless", harmless::register)
        .topic("shim", shim::register)
        .topic("applications", applications::register)
        .topic("degraded", degraded::register)
        .topic("field", field::register)
        .topic("mapping", mapping::register)
        .topic("farm", farm::register)
        .topic("corun", corun::register)
        .topic("sharing", sharing::register)
        .topic("config", config::register)
        .topic("slurm", slurm::register)
        .topic("collector", collector::register)
        .topic("history", collector::register_history)
        .topic("scancel", scancel::register)
        .topic("scavenging", scavenging::register)
        .topic("placement", placement::register)
        .topic("inputs", inputs::register)
        .topic("cluster", cluster::register)
        .topic("queue", queue::register)
        .topic("users", users::register)
        .topic("faults", faults::register)
        .topic("why", why::register)
        .topic("hangs", hangs::register)
        .topic("unasked", hangs::register_unasked)
        .topic("top", top::register)
        .topic("pilot", pilot::register)
        .topic("manual", manual::register)
        .topic("chaos", chaos::register)
        .topic("soak", soak::register)
        .main()
}
