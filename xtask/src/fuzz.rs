//! `cargo xtask fuzz`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{RunCommand, cargo, step};
use crate::{apt, host};

/// The crate of the targets, which is outside the workspace.
pub const MANIFEST: &str = "tests/fuzz/Cargo.toml";

/// Flags for LLVM's coverage counters, which guide libFuzzer. They work on stable Rust.
const INSTRUMENTATION: &str = "-Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub struct Args {
    /// The name of a directory in tests/fuzz/seeds [default: each in turn]
    target: Option<String>,
    /// How long to run each target
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Run the target once on this input, such as one that it has saved
    #[arg(long, value_name = "FILE", requires = "target")]
    replay: Option<PathBuf>,
}

/// Builds the fuzzer and runs it. Its corpus is kept in `target/fuzz` for the next run.
pub fn run(options: &Args) -> Result<()> {
    let seeds = host::repository().join("tests/fuzz/seeds");
    let work = host::repository().join("target/fuzz");
    let mut targets = names_in(&seeds)?;
    if let Some(target) = &options.target {
        ensure!(targets.contains(target), "there is no {target}: choose {}", targets.join(", "));
        targets = vec![target.clone()];
    }
    let program = build(&work)?;

    let mut failed = Vec::new();
    for target in targets {
        step(format!("Fuzzing {target}"));
        let mut fuzzer = Command::new(&program);
        fuzzer.env("FUZZ_TARGET", &target).args(["-timeout=25", "-rss_limit_mb=2048"]);
        if let Some(input) = &options.replay {
            return fuzzer.arg(input).run();
        }
        let corpus = work.join("corpus").join(&target);
        fs::create_dir_all(&corpus)?;
        compile_seeds(&seeds.join(&target), &corpus)?;
        fuzzer.arg(format!("-artifact_prefix={}/{target}-", work.display()));
        fuzzer.arg(format!("-max_total_time={}", options.seconds));
        fuzzer.args(["-verbosity=0", "-print_funcs=0", "-print_final_stats=1"]);
        if !fuzzer.arg(corpus).arg(seeds.join(&target)).status()?.success() {
            failed.push(target);
        }
    }
    ensure!(
        failed.is_empty(),
        "{} failed; the inputs are in {}",
        failed.join(", "),
        work.display()
    );
    Ok(())
}

fn build(work: &Path) -> Result<PathBuf> {
    if host::which("c++").is_none() {
        apt::install(&["g++"])?;
    }
    step("Building the fuzzer");
    // Use the workspace's lock file, to fuzz the dependency versions that are shipped.
    let root = host::repository();
    fs::copy(root.join("Cargo.lock"), root.join(MANIFEST).with_file_name("Cargo.lock"))?;
    // Name the target explicitly, so that the flags do not apply to build scripts, which are not
    // linked with libFuzzer.
    let machine = Command::new("rustc").args(["--print", "host-tuple"]).read()?;
    let mut build = cargo();
    build.args(["build", "--manifest-path", MANIFEST, "--target", &machine, "--target-dir"]);
    build.arg(work).env("RUSTFLAGS", INSTRUMENTATION).run()?;
    Ok(work.join(machine).join("debug/lockstep-fuzz"))
}

/// Makes a small shared library of each seed that is C source.
fn compile_seeds(seeds: &Path, corpus: &Path) -> Result<()> {
    names_in(seeds)?.iter().filter(|name| name.ends_with(".c")).try_for_each(|name| {
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-g", "-shared", "-fPIC", "-nostdlib", "-Wl,-z,noseparate-code", "-o"]);
        cc.arg(corpus.join(name).with_extension("so")).arg(seeds.join(name)).run()
    })
}

fn names_in(directory: &Path) -> Result<Vec<String>> {
    let list = || -> std::io::Result<Vec<String>> {
        fs::read_dir(directory)?.map(|it| Ok(it?.file_name().display().to_string())).collect()
    };
    let mut names = list().with_context(|| format!("cannot list {}", directory.display()))?;
    names.sort();
    Ok(names)
}
