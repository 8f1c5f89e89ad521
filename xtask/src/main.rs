//! Development tasks, run as `cargo xtask TASK`. Each fetches what it needs.

mod apt;
mod bench;
mod build;
mod conda;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod host;
mod layers;
mod lint;
mod root;
mod shell;
mod soak;
mod std_source;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Build, test and benchmark Lockstep.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Xtask {
    /// Show Lockstep at work on a small MPI program
    Demo,
    /// Run the unit tests, then the end-to-end tests as root
    Test(test::Args),
    /// Measure each promise about speed against its target
    Bench(bench::Args),
    /// Run random jobs, cancellations and daemon kills, and look for wrong results and leaks
    Soak(soak::Args),
    /// Feed random input to everything that Lockstep parses
    Fuzz(fuzz::Args),
    /// Run the end-to-end tests on an older kernel, in QEMU
    Vm(vm::Args),
    /// Make a Debian package and a tarball in target/dist
    Dist(dist::Args),
    /// Rebuild the BPF objects in ebpf/objects
    BuildEbpf {
        /// Change nothing; fail if the objects do not match their source
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt and clippy on everything, the BPF programs and the arm64 code included
    Lint {
        /// Only the BPF programs
        #[arg(long)]
        ebpf: bool,
    },
}

fn run() -> Result<()> {
    if ebpf::wrapper::is_requested() {
        match ebpf::wrapper::exec_rustc()? {}
    }
    match Xtask::parse() {
        Xtask::Demo => demo::run(),
        Xtask::Test(options) => test::run(&options),
        Xtask::Bench(options) => bench::run(&options),
        Xtask::Soak(options) => soak::run(&options),
        Xtask::Fuzz(options) => fuzz::run(&options),
        Xtask::Vm(options) => vm::run(&options),
        Xtask::Dist(options) => dist::run(&options),
        Xtask::BuildEbpf { check: false } => ebpf::build(),
        Xtask::BuildEbpf { check: true } => ebpf::check(),
        Xtask::Lint { ebpf: true } => lint::bpf_programs(),
        Xtask::Lint { ebpf: false } => lint::everything(),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
