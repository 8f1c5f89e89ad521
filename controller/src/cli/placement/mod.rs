//! `lockstep topology`, `place` and `simulate`: node allocation, apart from any cluster.

mod outline;
mod picture;
pub mod place;
mod plot;
pub mod simulate;
pub mod topology;

use std::fs;
use std::path::{Path, PathBuf};

use anstyle::Style;
use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lockstep_place::{Algorithm, Pattern, Topology};
use serde::Serialize;

use crate::terminal;

/// It rises when a field of the JSON goes or changes its meaning.
const SCHEMA: u32 = 1;

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();

/// Reads an algorithm's name, and lists them all in the help.
pub fn algorithms() -> impl TypedValueParser<Value = Algorithm> {
    one_of(Algorithm::ALL, Algorithm::name)
}

fn patterns() -> impl TypedValueParser<Value = Pattern> {
    one_of(Pattern::ALL, Pattern::name)
}

fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(name)).try_map(move |given| {
        all.into_iter().find(|&it| name(it).eq_ignore_ascii_case(&given)).ok_or("unknown name")
    })
}

/// The options that name a network.
#[derive(clap::Args)]
struct Network {
    /// The network, in any format that `lockstep topology` reads
    #[arg(long, value_name = "FILE")]
    topology: PathBuf,
    /// Which of a YAML file's topologies [default: the cluster's default]
    #[arg(long, value_name = "NAME")]
    topology_name: Option<String>,
}

impl Network {
    /// Loads a topology that has nodes to give, and passes on its warnings.
    fn load(&self) -> Result<Topology> {
        let path = &self.topology;
        let topology = Topology::load_named(path, self.topology_name.as_deref())?;
        ensure!(topology.nodes().len() > 0, "{}: the topology lists no nodes", path.display());
        warn(path, &topology);
        Ok(topology)
    }
}

/// Passes on what is odd about a topology.
pub fn warn(path: &Path, topology: &Topology) {
    for warning in topology.warnings() {
        terminal::say(format_args!("{}: {warning}", path.display()));
    }
}

fn print_json(result: &impl Serialize) -> Result<()> {
    Ok(terminal::print(&(serde_json::to_string_pretty(result)? + "\n"))?)
}

/// Refuses, before any work, an output that has no directory or would replace an input.
pub fn check_output(output: &Path, inputs: &[&Path]) -> Result<()> {
    let check = || {
        let target = fs::canonicalize(output).or_else(|_| std::path::absolute(output))?;
        ensure!(!target.is_dir(), "it is a directory");
        ensure!(target.parent().is_some_and(Path::is_dir), "its directory does not exist");
        let is_input = |input: &&Path| fs::canonicalize(input).is_ok_and(|input| input == target);
        ensure!(!inputs.iter().any(is_input), "it is one of the inputs");
        Ok(())
    };
    check().with_context(|| format!("cannot write {}", output.display()))
}

fn write_output(output: &Path, text: &str) -> Result<()> {
    fs::write(output, text).with_context(|| format!("cannot write {}", output.display()))
}

/// Lines up rows under a dim heading. The first `words` columns go left, and the rest right.
fn table<const N: usize>(heading: [&str; N], words: usize, rows: &[[String; N]]) -> String {
    let heading = heading.map(str::to_owned);
    let all = || std::iter::once(&heading).chain(rows);
    let widths: [usize; N] =
        std::array::from_fn(|at| all().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(at, (cell, width))| {
            // A host list can be wider than `format!` will pad.
            let gap = " ".repeat(width - cell.chars().count());
            if at < words { format!("  {cell}{gap}") } else { format!("  {gap}{cell}") }
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    let body: String = rows.iter().map(|row| line(row) + "\n").collect();
    format!("{DIM}{}{DIM:#}\n{body}", line(&heading))
}

/// Such as `-12.5%`, for `value` against `base`.
fn change(value: f64, base: f64) -> String {
    if base > 0.0 && value != base {
        format!("{:+.1}%", (value / base - 1.0) * 100.0)
    } else {
        String::new()
    }
}
